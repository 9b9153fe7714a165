import asyncio
import time

import pytest
import uvloop
import zmq

from cypris.replicas.dealer import Dealer


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("use", [lambda dealer: dealer.send(b"more"), Dealer.poll, lambda dealer: None])
def test_a_message_wakes_the_reader_even_if_another_use_of_the_socket_takes_its_signal(run, use):
    async def main():
        with zmq.Context() as context, context.socket(zmq.ROUTER) as router, context.socket(zmq.DEALER) as socket:
            router.linger = socket.linger = 0
            router.bind("inproc://engine")
            socket.connect("inproc://engine")
            with Dealer(socket) as dealer:
                dealer.send(b"hello")
                peer, _ = router.recv_multipart()
                reading = asyncio.create_task(dealer.receive())
                await asyncio.sleep(0.01)
                router.send_multipart([peer, b"first"])
                router.send_multipart([peer, b"second"])
                time.sleep(0.01)  # A send looks for news only if the last one did not just do so.
                use(dealer)
                async with asyncio.timeout(10):
                    assert [await reading, await dealer.receive()] == [b"first", b"second"]

    run(main())
