import contextlib

import pytest
import zmq

from cypris_proto.errors import StartupError
from cypris_proto.launch import Endpoint
from cypris_proto.zmq_link import _key_pair, bound_router, connect_dealer, named_endpoint

KEY = "a secret of some length"


@pytest.fixture
def router():
    with bound_router(Endpoint("tcp://127.0.0.1:*", KEY)) as bound:
        yield bound


@pytest.fixture
def dealer():
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        yield socket


def say_hello(dealer):
    with contextlib.suppress(zmq.Again):  # A dealer that has been refused already has no queue, and would block.
        dealer.send(b"hello", zmq.NOBLOCK)


@pytest.mark.parametrize(("key", "heard"), [(KEY, True), (KEY + "!", False), (None, False)])
def test_a_tcp_engine_hears_only_those_with_its_key(router, dealer, key, heard):
    connect_dealer(dealer, Endpoint(router.getsockopt_string(zmq.LAST_ENDPOINT), key))
    say_hello(dealer)
    assert bool(router.poll(5000 if heard else 300)) == heard


def test_knowing_the_engines_public_key_is_not_enough(router, dealer):
    dealer.curve_serverkey, _ = _key_pair(KEY, "engine")
    dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
    dealer.connect(router.getsockopt_string(zmq.LAST_ENDPOINT))
    say_hello(dealer)
    assert not router.poll(300)


@pytest.mark.parametrize(("address", "cause"), [("tcp://127.0.0.1:5", "CYPRIS_ENGINE_KEY"), ("host:5", "neither")])
def test_addresses_that_are_refused(address, cause):
    with pytest.raises(StartupError, match=cause):
        named_endpoint(address, None)


def test_a_local_socket_is_private_and_replaces_no_file(tmp_path):
    path = tmp_path / "new" / "engine.sock"
    endpoint = named_endpoint(f"ipc://{path}", None)
    with bound_router(endpoint):
        assert (path.parent.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    assert not path.exists()

    path.write_text("notes")
    with pytest.raises(StartupError, match="is not a socket"), bound_router(endpoint):
        pass
    path.parent.chmod(0o777)
    with pytest.raises(StartupError, match="other users can write"), bound_router(endpoint):
        pass
