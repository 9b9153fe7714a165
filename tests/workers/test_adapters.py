"""Mixed batches of adapters and the base model against peft, on whatever device there is."""

import copy
import dataclasses
import random
from itertools import cycle

import peft
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from cypris_proto.config import AdapterConfig
from cypris_proto.errors import StartupError
from cypris_proto.sampling import Sampling
from cypris_workers.random_checkpoint import write_tokenizer
from tests.support.adapters import logprobs_after, write_adapter, write_lora, write_lora_with_tokens, write_soft_prompt
from tests.support.families import CASES
from tests.support.gguf_files import write_gguf
from tests.support.local_engine import LocalEngine, RanksEngine
from tests.support.models import VOCAB, write_tiny_model
from tests.workers import test_formats

ROOM = AdapterConfig(
    enable_lora=True,
    max_loras=3,
    max_lora_rank=24,
    lora_extra_vocab_size=8,
    enable_prompt_adapter=True,
    max_prompt_adapters=1,
    max_prompt_adapter_token=64,
)
SERVED = {"adapters": ROOM, "dtype": "float32"}
SHARED, COUNT, TOLERANCE = 300, 5, 2e-3  # Every vocabulary has the shared tokens.
SCORED = Sampling(temperature=0, logprobs=SHARED, prompt_logprobs=SHARED)
LENGTHS = (60, 5, 17, 33, 2, 49)  # Steps have 48 tokens, so prompts are chunked beside others' decoding.
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {  # The first match wins. They are sorted, since peft before 0.22 saves them so.
    "rank_pattern": {r"^model\..*\.[kv]_proj": 9, r"layers\.1\.mlp\.up_proj": 24, "proj": 3, "up_proj": 1},
    "alpha_pattern": {r"0\.self_attn\.q_proj": 1, "layers.0.mlp.down_proj": 2.5, "q_proj": 20},
}
# peft refuses Jamba's out_proj, and transformers reads the weight of its dt_proj without calling the layer.
PASSED_OVER = {"deepseek_v2": ("kv_b_proj",), "deepseek_v3": ("kv_b_proj",), "jamba": ("out_proj", "dt_proj")}
OTHER_FORMATS = ("gptq, act-order", "gptq, odd sizes", "awq", "marlin", "squeezellm", "nf4", "bitsandbytes int8")
QUICK_FAMILIES = ("gpt-2", "persimmon", "gemma 2", "gpt-neox: a renamed head")


class Served:
    """An engine, its adapters, and peft's model for each. The first is the base."""

    def __init__(self, engine, base, folder):
        self.engine, self.base, self._folder, self.adapters, self.references = engine, base, folder, [None], [base]

    def add(self, write, base=None, **options):
        path = self._folder / f"adapter {len(self.adapters)}"
        self.load(path, write(path, base or self.base, seed=len(self.adapters), **options))

    def load(self, path, reference):
        kind = "soft prompt" if reference.active_peft_config.is_prompt_learning else "lora"
        self.adapters.append(self.engine.load_adapter(path, kind))
        self.references.append(reference)

    def assert_matches(self, copies=1):
        """Each prompt has the last ids of its adapter's vocabulary."""
        rng, references, prompts = random.Random(0), self.references * copies, []
        for reference, length in zip(references, cycle(LENGTHS)):
            size = reference.config.get_text_config().vocab_size
            prompts.append([size - 1, size - 3, 7, *rng.choices(range(size), k=length)])
        results = self.engine.generate(prompts, COUNT, SCORED, self.adapters * copies)
        for place, (reference, result) in enumerate(zip(references, results, strict=True)):
            assert len(result.scores) == len(result.tokens) - 1, result.error
            logprobs = logprobs_after(reference, result.tokens[:-1])
            assert result.errors_against(logprobs).abs().max() < TOLERANCE, place
            assert (logprobs[-COUNT:].amax(1) - logprobs[range(-COUNT, 0), result.tokens[-COUNT:]]).max() < TOLERANCE
        for reference in self.references[1:]:  # Or else the comparison would show nothing.
            own, plain = (logprobs_after(model, [7, 8, 9])[:, :SHARED] for model in (reference, self.base))
            assert (own - plain).abs().max() > 10 * TOLERANCE


def serve(folder, base, tensor=1, stages=1, path=None, **options):
    path, options = path or folder, SERVED | options
    engine = RanksEngine(path, tensor, stages, **options) if tensor * stages > 1 else LocalEngine(path, **options)
    return Served(engine, base, folder)


def linear_layers(model):
    """All that can be adapted, but the head."""
    layers = [(path, layer) for path, layer in model.named_modules() if isinstance(layer, torch.nn.Linear | Conv1D)]
    others = ("router", "shared_expert_gate", *PASSED_OVER.get(model.config.model_type, ()))
    return [path for path, layer in layers if layer is not model.get_output_embeddings() and not path.endswith(others)]


def path_of(model, module):
    return next(path for path, layer in model.named_modules() if layer is module)


def needs(*options):
    missing = set(options) - {field.name for field in dataclasses.fields(peft.LoraConfig)}
    return pytest.mark.skipif(bool(missing), reason=f"this peft has no {missing}")


@pytest.mark.parametrize(("tensor", "stages"), [(1, 1), pytest.param(2, 1, marks=pytest.mark.slow), (3, 2)])
def test_a_mixed_batch_with_more_adapters_than_slots(tensor, stages, tmp_path):
    served = serve(tmp_path, write_tiny_model(tmp_path, intermediate_size=101), tensor, stages)
    served.add(write_lora)
    served.add(write_lora, r=17, lora_alpha=3, use_rslora=True, target_modules=["k_proj", "gate_proj", *TABLES])
    served.add(write_soft_prompt)
    served.add(write_lora, **PATTERNS)
    served.add(write_lora_with_tokens, tmp_path, target_modules=["v_proj", "down_proj", *TABLES])
    served.add(write_soft_prompt, virtual_tokens=53)
    served.add(write_lora, r=1, target_modules=["o_proj"], layers_to_transform=[1])
    served.assert_matches(copies=2)


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=() if each in QUICK_FAMILIES else pytest.mark.slow) for each in CASES]
)
def test_each_family(family, tmp_path):
    model_type, settings = CASES[family]
    base, is_native = write_tiny_model(tmp_path, model_type, **settings), ":" not in family
    served = serve(tmp_path, base, tensor=2)
    served.add(write_lora, target_modules=linear_layers(base))
    served.add(write_soft_prompt)
    embedding, head = (path_of(base, table) for table in (base.get_input_embeddings(), base.get_output_embeddings()))
    if is_native:
        served.add(write_lora_with_tokens, tmp_path, target_modules=[embedding, head])
    served.assert_matches()


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        [{"target_modules": ["embed_tokens"]}, {"target_modules": ["lm_head"]}],
        pytest.param(
            [{"trainable_token_indices": [319, 7]}, {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [7]}}],
            marks=needs("trainable_token_indices"),
        ),
        pytest.param([{"target_modules": TABLES, "ensure_weight_tying": True}], marks=needs("ensure_weight_tying")),
        [{"modules_to_save": TABLES}, {"modules_to_save": ["lm_head"]}, {"modules_to_save": ["embed_tokens"]}],
    ],
    ids=["targets", "trainable tokens", "tied targets", "modules to save"],
)
def test_the_embedding_and_the_head(options, tied, tmp_path):
    served = serve(tmp_path, write_tiny_model(tmp_path, tie_word_embeddings=tied), stages=2)
    for each in options:
        served.add(write_lora, **each)
    served.assert_matches()


def test_a_vocabulary_that_was_cut_to_its_tokenizer(tmp_path):
    served = serve(tmp_path, write_tiny_model(tmp_path))
    (shrunk := copy.deepcopy(served.base)).resize_token_embeddings(VOCAB - 11)
    served.add(write_lora, shrunk, target_modules=["q_proj", *TABLES])
    served.assert_matches()


def test_aphrodites_file_of_added_tokens(tmp_path):
    served, path = serve(tmp_path, write_tiny_model(tmp_path)), tmp_path / "old"
    reference = write_lora_with_tokens(path, tmp_path, target_modules=["q_proj", *TABLES])
    tensors = load_file(path / "adapter_model.safetensors")
    head, embedding = (tensors.pop(key)[VOCAB:] for key in sorted(tensors) if "base_layer" in key)
    save_file({"input_embeddings": embedding, "output_embeddings": head}, path / "new_embeddings.safetensors")
    torch.save(tensors, path / "adapter_model.bin")
    (path / "adapter_model.safetensors").unlink()
    served.load(path, reference)
    served.assert_matches()


@pytest.mark.filterwarnings("ignore:PiSSA changes")
def test_p_tuning_and_a_converted_pissa(tmp_path):
    served = serve(tmp_path, base := write_tiny_model(tmp_path))
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=5, encoder_hidden_size=16)
    served.add(write_adapter, config=config)

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights="pissa")
    trained = peft.get_peft_model(copy.deepcopy(base), config)
    config.init_lora_weights = True
    trained.save_pretrained(initial := str(tmp_path / "initial"))
    config.init_lora_weights = "pissa"
    for parameter in (parameter for parameter in trained.parameters() if parameter.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    trained.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=initial)
    served.load(tmp_path / "converted", trained)
    served.assert_matches()


@pytest.mark.parametrize(
    ("case", "tensor"),
    [
        ("gptq, an order for each part", 3),
        ("w4a16, tied", 1),
        *(pytest.param(case, tensor, marks=pytest.mark.slow) for case in OTHER_FORMATS for tensor in (1, 3)),
    ],
)
def test_a_quantized_base(case, tensor, tmp_path):
    """peft has the weights that the files stand for."""
    served = serve(tmp_path, test_formats.write(tmp_path, case), tensor)
    served.add(write_lora, r=9)
    served.add(write_lora, target_modules=["k_proj", "down_proj", *TABLES])
    served.assert_matches()


@pytest.mark.parametrize("family", ["llama 3", "phi-3, heads of 96"])
def test_a_gguf_base(family, tmp_path):
    """Llama's has the rows of its queries and keys in another order."""
    model_type, settings = CASES[family]
    base = write_tiny_model(tmp_path / "original", model_type, **settings | {"rope_parameters": None})
    served = serve(tmp_path, base, tensor=2, path=write_gguf(tmp_path / "model.gguf", base, lambda key: Type.Q4_0))
    served.add(write_lora, target_modules=[*linear_layers(base), *TABLES])
    served.add(write_soft_prompt)
    served.assert_matches()


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3"])
def test_the_text_model_beside_a_vision_tower(model_type, tmp_path):
    """The adapter has tensors for the tower too. The first model is native, and the second is not."""
    text = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    torch.manual_seed(0)
    (base := transformers.AutoModelForImageTextToText.from_config(config).eval()).save_pretrained(tmp_path)
    write_tokenizer(tmp_path, VOCAB)
    served = serve(tmp_path, base)
    served.add(write_lora, target_modules=["q_proj", "down_proj"], rank_pattern={r"language_model\..*\.q_proj": 7})
    served.assert_matches()


@pytest.mark.parametrize(
    ("family", "target", "words"),
    [
        ("deepseek v3", "kv_b_proj", "adapts model.layers.0.self_attn.kv_b_proj"),
        ("granite: multipliers", "embed_tokens", "changes the embedding .* GraniteForCausalLM"),
    ],
)
def test_a_layer_that_cannot_be_adapted_is_refused(family, target, words, tmp_path):
    model_type, settings = CASES[family]
    served = serve(tmp_path, write_tiny_model(tmp_path, model_type, **settings))
    with pytest.raises(StartupError, match=words):
        served.add(write_lora, target_modules=["o_proj", target])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_are_as_close_to_float32_as_in_peft(dtype, tmp_path):
    served = serve(tmp_path, write_tiny_model(tmp_path), dtype=dtype)
    served.add(write_lora, r=16, target_modules=[*linear_layers(served.base), *TABLES])
    adapter, reference = served.adapters[-1], served.references[-1]
    (result,) = served.engine.generate([random.Random(0).choices(range(VOCAB), k=100)], 30, SCORED, [adapter])
    exact = logprobs_after(reference, result.tokens[:-1])
    theirs = logprobs_after(reference.to(getattr(torch, dtype)), result.tokens[:-1]) - exact
    assert result.errors_against(exact).square().mean().sqrt() < 1.25 * theirs.square().mean().sqrt()
