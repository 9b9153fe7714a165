"""Files that llama.cpp's converter and quantizer wrote, against llama.cpp itself."""

import functools
import random
import shutil
from pathlib import Path

import gguf
import pytest
from huggingface_hub import snapshot_download

from cypris_proto.sampling import Sampling
from cypris_workers.random_checkpoint import SHAPES, write_checkpoint
from tests.formats.llama_cpp import convert, llama_server, program, quantize
from tests.formats.tools import run
from tests.support.loaded import load, same_weights, weights_of
from tests.support.local_engine import LocalEngine
from tests.support.models import SMOL, edit_json, write_tiny_model
from tests.support.server import Server

pytestmark = pytest.mark.formats

NEAR_TIE = 0.25  # llama.cpp rounds activations to 8 bits before it multiplies them with quantized weights.
PROMPTS = ["The lighthouse keeper climbed the 112 steps every evening, and", "def fibonacci(n):\n    ", "Café, thé et"]
CHATS = [
    [{"role": "user", "content": "Name the capital of France in one word."}],
    [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Blue."},
        {"role": "user", "content": "What in nature has that colour?"},
    ],
]

# K-quants need rows of whole blocks of 256, and the converter a tokenizer that it knows: SmolLM2's.
SHAPE = {"vocab_size": 49152, "hidden_size": 256, "intermediate_size": 512, "max_position_embeddings": 32768}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8192}
FAMILIES = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3}},
    "qwen2": {"rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 128, "tie_word_embeddings": True},
}
EXACT = ["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q3_K_S", "Q6_K"]
ROUNDED = ["Q2_K", "Q4_K_M", "Q5_K_M", "IQ4_NL", "IQ4_XS"]  # They have types whose two scales become one float16.


@pytest.fixture(scope="module")
def smol():
    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))


@pytest.fixture(scope="module")
def smol_f16(smol, tmp_path_factory):
    return convert(smol, tmp_path_factory.mktemp("smol") / "smol.gguf", "f16")


@pytest.fixture(scope="module")
def converted(smol, tmp_path_factory):
    @functools.cache
    def converted(family):
        model = write_tiny_model(folder := tmp_path_factory.mktemp(family), family, **SHAPE, **FAMILIES[family])
        for matrix in (parameter for parameter in model.parameters() if parameter.dim() == 2):
            matrix /= 3
        model.save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(smol / name, folder / name)
        if family == "qwen2":  # transformers would force Qwen's splitting on it. The converter goes by `architectures`.
            edit_json(folder / "config.json", model_type="llama")
        return convert(folder, folder / "model.gguf", "f32")

    return converted


def greedy(post, prompt, tokens):
    """For each token, llama.cpp's likeliest ones in order."""
    reply = post("/completion", prompt=prompt, n_predict=tokens, temperature=0, n_probs=8, cache_prompt=False)
    return [step["top_logprobs"] for step in reply["completion_probabilities"]]


def assert_greedy(post, prompt, tokens):
    """Each of our tokens is llama.cpp's own choice after the same tokens, or all but ties with it."""
    ours = ["" if token == "<|im_end|>" else token for token in tokens]  # It spells control tokens as nothing.
    while ours:
        for best, *others in greedy(post, prompt, len(ours)):
            token = ours.pop(0)
            same = next(other for other in (best, *others) if other["token"] == token)
            assert best["logprob"] - same["logprob"] < NEAR_TIE
            prompt = [*prompt, same["id"]]
            if same is not best:
                break


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_smollm2_gives_llama_cpps_greedy_text(kind, smol_f16):
    path = quantize(smol_f16, kind)
    with Server("run", path) as server, llama_server(path) as post:
        for text in PROMPTS:
            prompt = post("/tokenize", content=text, add_special=True)["tokens"]
            assert server.send("/v1/tokenize", {"prompt": text})[2]["tokens"] == prompt
            (choice,) = server.complete(text, max_tokens=24, temperature=0, logprobs=0).choices
            assert_greedy(post, prompt, choice.logprobs.tokens)
        for messages in CHATS:
            prompt = post("/tokenize", content=post("/apply-template", messages=messages)["prompt"])["tokens"]
            assert server.send("/v1/tokenize", {"messages": messages})[2]["tokens"] == prompt
            (choice,) = server.chat(messages, max_tokens=32, temperature=0, logprobs=True).choices
            assert_greedy(post, prompt, [step.token for step in choice.logprobs.content])
            assert messages is not CHATS[0] or choice.finish_reason == "stop"


@pytest.mark.parametrize(
    ("family", "kind"), [*(("llama", kind) for kind in EXACT + ROUNDED), ("qwen2", "Q6_K"), ("qwen3", "Q6_K")]
)
def test_logits_match_llama_cpps(family, kind, converted):
    """It runs its own float32 expansion of the file, which spares the comparison its 8-bit activations."""
    path, prompt = quantize(converted(family), kind), random.Random(0).choices(range(20, 49152), k=200)
    with llama_server(expanded := quantize(path, "F32")) as post:
        theirs = greedy(post, prompt, 8)
    expanded.unlink()
    engine, tolerance = LocalEngine(path, dtype="float32"), 1e-3 if kind in EXACT else 0.03
    prompts = [prompt + [step[0]["id"] for step in theirs[:known]] for known in range(len(theirs))]
    for step, result in zip(theirs, engine.generate(prompts, 1, Sampling(temperature=0, logprobs=32)), strict=True):
        ours = dict(zip(result.scores[0].top_ids, result.scores[0].top_logprobs, strict=True))
        assert [ours[other["id"]] for other in step] == pytest.approx(
            [other["logprob"] for other in step], abs=tolerance
        )
    assert kind.endswith("F16") or engine.description.ranks[0].memory.weights < 1.15 * path.stat().st_size


def test_the_parts_that_its_tool_splits_are_the_model(converted, tmp_path):
    path = quantize(converted("qwen3"), "Q4_K_M")
    run(program("llama-gguf-split"), "--split-max-tensors", "9", "--no-tensor-first-split", path, tmp_path / "m")
    assert len(list(tmp_path.iterdir())) > 2
    assert same_weights(weights_of(load(tmp_path)[1]), weights_of(load(path)[1]))


@pytest.mark.parametrize(("tied", "experts"), [(False, False), (True, False), (False, True)])
def test_random_checkpoints_have_its_mix_of_types_and_run_in_it(tied, experts, tmp_path, monkeypatch):
    def types(path):
        return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}

    deep = {"num_hidden_layers": 32, "vocab_size": 512, "tie_word_embeddings": tied}
    if experts:
        deep |= {"model_type": "qwen3_moe", "num_hidden_layers": 8, "moe_intermediate_size": 256}
        deep |= {"num_experts": 4, "num_experts_per_tok": 2}
    monkeypatch.setitem(SHAPES, "deep", SHAPES["tiny"] | deep)
    for kind in ("Q8_0", "Q4_K_M"):
        write_checkpoint("deep", tmp_path / kind, kind.lower())
        path = tmp_path / kind / "model.gguf"
        assert types(path) == types(quantize(quantize(path, "F16"), kind))
        with llama_server(path) as post:
            assert (
                post("/completion", prompt="a", n_predict=4, ignore_eos=True, grammar="root ::= [a-z ]+")[
                    "tokens_predicted"
                ]
                == 4
            )
