"""The core refuses a damaged message, or follows it without harm to itself, its workers or other requests."""

import msgspec
import pytest
import zmq

from cypris_engine.adapters.decrees import Decrees
from cypris_engine.admission import find_fault, find_misuse
from cypris_engine.core import Core
from cypris_engine.frontends.connections import Frontends
from cypris_proto import engine_messages as messages
from cypris_proto.adapters import AdapterSource
from cypris_proto.config import EngineConfig, LogConfig, ModelConfig, ParallelConfig
from cypris_proto.description import Abilities
from cypris_proto.images import Image, ImageInterface, ImageUse
from cypris_proto.launch import Endpoint, EngineLaunch
from cypris_proto.pooling import Pool, PoolingInterface
from cypris_proto.sampling import Ban, Dry, DynamicTemperature, Grammar, Mirostat, Sampling
from tests.fuzz.mutation import FRACTIONS, NUMBERS, VALUES, damaged_bytes, damaged_tree, rounds, survives
from tests.support.fake_worker import next_token
from tests.support.local_engine import SMALL, LocalEngine
from tests.support.models import VOCAB, write_tiny_model
from tests.support.serving_rig import THEM, ServingRig

NOT_FINITE = [float("inf"), float("-inf"), float("nan")]
PROMPT, KEY = [2, 3, 4, 5, 2, 3], b"key"
SAMPLING = Sampling(
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty", "tfs", "typical_p", "smoothing_curve"), 0.9),
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty", "top_a", "smoothing_factor", "skew"), 0.1),
    **dict.fromkeys(("eta_cutoff", "epsilon_cutoff", "xtc_probability", "xtc_threshold"), 0.01),
    **dict.fromkeys(("top_k", "seed", "logprobs", "prompt_logprobs", "no_repeat_ngram_size"), 4),
    logit_bias={3: 1.5},
    allowed_tokens=list(range(10)),
    banned_tokens=[6],
    bans=[Ban([7], 1, 3, [2])],
    dry=Dry(0.8, 1.75, 2, 5, [8]),
    dynamic_temperature=DynamicTemperature(0.5, 1.5, 1.0),
    nsigma=2.0,
    mirostat=Mirostat(5.0, 0.1, 10.0),
)
REQUEST = messages.TokenRequest(1, PROMPT, 5, 4, SAMPLING, [1], "salt", [(1, 3)], trial=2, marks=[9])
CONVERSATION = [
    messages.Hello(messages.PROTOCOL_VERSION),
    messages.Submit(REQUEST),
    messages.HoldImage(Image(KEY, 2, {})),
    messages.Submit(messages.TokenRequest(2, PROMPT, 6, 2, Sampling(), images=[ImageUse(KEY, [(1, 3)], 2)])),
    messages.Submit(messages.TokenRequest(3, PROMPT, 6, 0, Sampling(), pool=Pool(1, 3))),
    messages.Submit(messages.TokenRequest(4, PROMPT, 6, 2, Sampling(grammar=Grammar("g", "{}", [1], 1)), [1])),
    messages.Submit(messages.TokenRequest(5, PROMPT, 6, 1, Sampling(), part="first", series=1, adapter=1)),
    messages.ReleaseImage(KEY),
    messages.Abort([5], "stop"),
    messages.Ended("stop", 6, 1, 0.5, 0.25),
    messages.Asked(1, 2, 3),
    messages.KeyNote(KEY, 1, b"text", False),
    messages.KeyQuery(KEY),
    messages.KeyAbort(KEY),
    messages.StorePut(KEY, b"", b"label", b"question", b"answer"),
    messages.StorePut(b"next", KEY, b"label", b"question", b"answer"),
    messages.StoreQuery(b"next", "history"),
    messages.StoreDelete(KEY),
    messages.Admin(1, messages.LoadAdapter(AdapterSource("lora", "a", "weights"), True)),
    messages.Admin(2, messages.Adopt(messages.Decree(7, "soft prompt", "b", "weights"))),
    messages.Admin(3, messages.UnloadAdapter("lora", "a")),
    messages.Admin(4, messages.LoadModel(ModelConfig(model="a"), EngineConfig(max_model_len=9), ParallelConfig())),
    messages.Echo(0),
]
ABILITIES = Abilities(
    pooling=PoolingInterface("embed", 1, False, False), images=ImageInterface("a", {}, {}, {}, "float32", 4, 2)
)


def plain(message):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message))


def damaged(rng, message):
    if rng.random() < 0.2:
        return damaged_bytes(rng, msgspec.msgpack.encode(message))
    return msgspec.msgpack.encode(damaged_tree(rng, plain(message), [*VALUES, *NOT_FINITE, b"", KEY, b"next"]))


@pytest.fixture
def link():
    """The core's socket, and a frontend's."""
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router, context.socket(zmq.DEALER) as dealer:
        router.bind("inproc://core")
        dealer.linger = 0
        dealer.connect("inproc://core")
        yield router, dealer


def test_the_core_goes_on(link):
    launch = EngineLaunch(LogConfig(), ModelConfig(model="base"), EngineConfig(), ParallelConfig(), Endpoint(""))
    bystander = messages.TokenRequest(123456789, PROMPT, 6, 1, Sampling())
    for rng in rounds(60):
        rig = ServingRig(abilities=ABILITIES)
        core, reader = Core(launch, rig.frontends, lambda _: None), Frontends(link[0])
        core.open(rig.serving)
        rig.load("first")
        rig.serving.submit(THEM, bystander)
        sent = [damaged(rng, each) if rng.random() < 0.4 else msgspec.msgpack.encode(each) for each in CONVERSATION]
        with survives(
            [raw for raw, each in zip(sent, CONVERSATION, strict=True) if raw != msgspec.msgpack.encode(each)]
        ):
            for raw in sent:
                link[1].send(raw)
                while link[0].poll(0):
                    for frontend, message in reader.receive():
                        core._handle(frontend, message)
                rig.turn()
            rig.finish()
            core._report(0.0)
            assert core.metrics.exposition() and rig.metrics.exposition()
            assert rig.tokens(bystander.id) == [next_token(PROMPT)]
            msgspec.msgpack.encode([message for _, message in rig.frontends.heard])


def test_a_decree_after_the_greatest_stamp_can_still_be_sent():
    decrees = Decrees()
    assert decrees.is_news(messages.Decree(2**64 - 1, "lora", "a", None))
    assert plain(decrees.mint("lora", "b", None))["stamp"] == 2**64 - 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # The worker's tables are float32.
def test_a_real_worker_survives_any_number_that_is_admitted(tmp_path):
    write_tiny_model(tmp_path)
    engine, admitted = LocalEngine(tmp_path, graphs=False), 0
    bystander = messages.TokenRequest(0, PROMPT, 6, 2, Sampling(temperature=0))
    expected = engine.serve([bystander])[0].tokens
    for rng in rounds(200):
        tree = damaged_tree(rng, plain(REQUEST), [*NUMBERS, *FRACTIONS, *NOT_FINITE, 0.0, -1.0, [], None])
        with survives(tree, msgspec.ValidationError):
            spec = msgspec.convert(tree | {"id": 1}, messages.TokenRequest)
            if not (find_fault(spec, SMALL, VOCAB, 20) or find_misuse(spec, Abilities(), {}) or spec.max_tokens > 9):
                ours, theirs = engine.serve([bystander, spec])
                assert ours.tokens == expected and theirs.finish and all(0 <= each < VOCAB for each in theirs.tokens)
                admitted += 1
    assert admitted > 20
