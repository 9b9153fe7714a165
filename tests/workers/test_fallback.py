"""Models that have no wiring file: their options, their checkpoints, and what is refused. Against transformers."""

import json
import logging

import pytest
import torch
import transformers
from transformers.models.granite.modeling_granite import GraniteMLP

from cypris_kernels.packed.layout import Packed
from cypris_proto.config import ParallelConfig
from cypris_proto.errors import StartupError
from cypris_proto.sampling import Sampling
from cypris_workers.parallel.peers import Peers
from cypris_workers.random_checkpoint import write_tokenizer
from tests.support import packers
from tests.support.families.dense import YARN
from tests.support.families.fallback import CASES, LATENT
from tests.support.forecast import outline
from tests.support.loaded import matrices, offload_on_a_cpu, open_loader, weights_of
from tests.support.local_engine import LocalEngine, RanksEngine
from tests.support.models import VOCAB, edit_json, edit_tensors, reference_logprobs, write_tiny_model
from tests.support.pretended_card import Recording
from tests.workers.test_dense_checkpoints import assert_scores_match, rename_tensors
from tests.workers.test_models import SCORED, random_prompts

SHAPE = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None}


def write_case(folder, start):
    ((model_type, settings),) = (case for name, case in CASES.items() if name.startswith(f"{start}:"))
    return write_tiny_model(folder, model_type, **settings)


def open_config(folder, **config):
    (folder / "config.json").write_text(json.dumps(SHAPE | config))
    return open_loader(folder, load_format="dummy")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "new"}, "new is not supported: neither Cypris nor transformers"),
        ({"model_type": "new", "auto_map": {"AutoConfig": "a.B"}}, "needs the checkpoint's own code"),
        ({"model_type": "phi", "architectures": ["OwnForCausalLM"], "auto_map": {"AutoModel": "a.B"}}, "own code"),
        ({"model_type": "phi", "architectures": ["PhiForTokenClassification"]}, "such as PhiForCausalLM"),
        ({"model_type": "vit"}, "not a decoder"),
        ({"model_type": "bart"}, "has an encoder"),
        ({"model_type": "ernie"}, "bidirectional"),
        ({"model_type": "bloom"}, "attention interface"),
        ({"model_type": "falcon", "alibi": True}, "attention interface|bias"),
        ({"model_type": "doge"}, "adds a bias"),
        ({"model_type": "llama4_text", "attention_chunk_size": 32, "intermediate_size_mlp": 64}, "chunked"),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, "recurrent or convolutional"),
        ({"model_type": "olmoe", "hidden_act": "gelu"}, "another activation"),
        ({"model_type": "granite", "head_dim": 512}, "the head size is 512"),
        ({"model_type": "granite", "hidden_size": "wide"}, "transformers fails on it with .*hidden_size"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(config, cause, tmp_path):
    with pytest.raises(StartupError, match=cause):
        open_config(tmp_path, **config)


@pytest.mark.parametrize(
    "change",
    [lambda x: x + 0.01 * x.roll(1, dims=1), lambda x: x + 0.01 * torch.arange(x.shape[1])[:, None]],
    ids=["mixing", "counting"],
)
def test_what_only_a_trial_shows_is_refused(change, tmp_path, monkeypatch):
    forward = GraniteMLP.forward
    monkeypatch.setattr(GraniteMLP, "forward", lambda self, x: forward(self, change(x)))
    with pytest.raises(StartupError, match=r"mixes tokens outside attention.*before model\.layers\.0\.mlp\.gate_proj"):
        open_config(tmp_path, model_type="granite")


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x if x.isfinite().all() else x.nan_to_num(),
        lambda x: x * torch.tensor([2.0], device=x.device),
        lambda x: x * torch.ones(1).to(x.device),
    ],
    ids=["a value", "a constant", "a copy"],
)
def test_a_model_that_needs_the_host_runs_without_graphs(change, tmp_path, monkeypatch, caplog):
    forward = GraniteMLP.forward
    monkeypatch.setattr(GraniteMLP, "forward", lambda self, x: forward(self, change(x)))
    reference = write_case(tmp_path, "granite")
    assert_scores_match(engine := LocalEngine(tmp_path, dtype="float32"), reference, 9)
    assert not engine.model.is_capturable and "runs without CUDA graphs" in caplog.text


@pytest.mark.parametrize("family", ["opt", "vaultgemma", "minicpm3"])
def test_a_step_and_its_logits_leave_the_host_alone(family, tmp_path, monkeypatch):
    write_case(tmp_path, family)
    engine, steps = LocalEngine(tmp_path, device="cpu"), []
    monkeypatch.setattr(type(engine.model), "forward", lambda *arguments: steps.append(arguments[1:]))
    engine.generate(random_prompts(5, 3), 1, Sampling(temperature=0))
    monkeypatch.undo()
    (batch, hidden), model = steps[0], engine.model
    with torch.inference_mode():
        assert Recording().run(lambda _: (model.forward(batch, hidden), model.logits(hidden)), None)


@pytest.mark.parametrize("family", ["olmo 2", "phi", "minicpm3", "olmoe"])
def test_three_ranks_match_transformers(family, tmp_path):
    reference = write_case(tmp_path, family)
    assert_scores_match(engine := RanksEngine(tmp_path, 3, dtype="float32"), reference, 9)
    assert sum(matrix.numel() for matrix in matrices(engine.model)) < reference.num_parameters() / 2.5


def test_stages_are_refused(tmp_path):
    write_case(tmp_path, "granite")
    with pytest.raises(StartupError, match="in place of --pipeline-parallel-size"):
        open_loader(tmp_path, Peers(ParallelConfig(pipeline_parallel_size=2), 0))


@pytest.mark.parametrize("ranks", [1, 2])
def test_gptq_stays_packed_beside_the_masks_of_old_checkpoints(ranks, tmp_path):
    reference = write_case(tmp_path, "gpt-neox")
    changes = {"gpt_neox.layers.0.attention.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool)}
    for path, layer in reference.gpt_neox.named_modules(prefix="gpt_neox"):
        if isinstance(layer, torch.nn.Linear):
            parts, values = packers.gptq(order="shared")(*layer.weight.shape)
            layer.weight.copy_(values)
            changes |= {f"{path}.{suffix}": part.contiguous() for suffix, part in parts.items()}
            changes[f"{path}.weight"] = None
    edit_tensors(tmp_path, changes)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    assert_scores_match(engine := RanksEngine(tmp_path, ranks, dtype="float32"), reference)
    assert sum(isinstance(matrix, Packed) for matrix in matrices(engine.model)) == 8
    edit_json(tmp_path / "config.json", dtype="float16")
    assert outline(tmp_path / "config.json").model == outline(tmp_path).model


def test_weights_that_are_quantized_at_load(tmp_path):
    reference = write_case(tmp_path, "starcoder2")
    engine = LocalEngine(tmp_path, dtype="float32", quantization="bitsandbytes")
    assert [isinstance(matrix, Packed) for matrix in matrices(engine.model)] == [True] * 12
    for name, weight in weights_of(engine.model).items():
        reference.get_parameter(name.removeprefix("whole.")).copy_(weight)
    assert_scores_match(engine, reference)


def test_offloaded_weights(tmp_path, monkeypatch):
    reference = write_case(tmp_path, "olmoe")
    offload_on_a_cpu(monkeypatch, 2**30)
    assert_scores_match(engine := LocalEngine(tmp_path, dtype="float32"), reference)
    assert engine.description.ranks[0].memory.offloaded > 3 * reference.num_parameters()


@pytest.mark.parametrize(
    ("family", "options"),
    [("vaultgemma", {"dtype": "bfloat16"}), ("phi", {"dtype": "float32", "kv_cache_dtype": "fp8"})],
)
def test_narrow_types_stay_close(family, options, tmp_path):
    reference = write_case(tmp_path, family)
    (result,) = LocalEngine(tmp_path, **options).generate(random_prompts(40), 4, SCORED)
    assert 1e-4 < result.errors_against(reference_logprobs(reference, result.tokens)).abs().mean() < 0.1


def test_dummy_weights_run_and_the_log_names_the_fallback_once(tmp_path, caplog):
    open_config(tmp_path, model_type="smollm3")
    with caplog.at_level(logging.INFO):
        (result,) = RanksEngine(tmp_path, 2, load_format="dummy").generate(random_prompts(5), 3, SCORED)
    assert len(result.tokens) == 8 and caplog.text.count("so the fallback runs") == 1


def test_rope_options_replace_the_configs(tmp_path):
    reference = write_tiny_model(tmp_path, "stablelm", rope_parameters=YARN | {"rope_theta": 777.0})
    own = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    edit_json(tmp_path / "config.json", rope_parameters=own, max_position_embeddings=128)
    engine = LocalEngine(tmp_path, dtype="float32", rope_scaling={"type": "yarn", "factor": 4}, rope_theta=777)
    assert_scores_match(engine, reference, 200)
    assert engine.description.longest_length == 512
    write_case(tmp_path, "opt")
    with pytest.raises(StartupError, match="one rope_theta"):
        open_loader(tmp_path, rope_theta=777)


def test_dynamic_rope_is_that_of_the_served_length_for_every_request(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    reference = write_tiny_model(tmp_path, "olmo2", max_position_embeddings=128, rope_parameters=rope)
    (tokens,) = random_prompts(256)
    expected, engine = reference_logprobs(reference, [*tokens, 0]), LocalEngine(tmp_path, dtype="float32")
    (result,) = engine.generate([tokens[:30]], 0, SCORED)
    assert result.errors_against(expected[:29]).abs().max() < 1e-3 and engine.model.is_capturable


def test_a_checkpoint_of_the_bare_model_with_habits_and_leftovers_in_its_config(tmp_path):
    reference = write_case(tmp_path, "opt")
    rename_tensors(tmp_path, lambda name: name.removeprefix("model."), {})
    habits = {"output_attentions": True, "return_dict": False, "attn_implementation": "flash_attention_2"}
    edit_json(tmp_path / "config.json", auto_map={"AutoModel": "own.Model"}, **habits)
    assert_scores_match(LocalEngine(tmp_path, dtype="float32"), reference)


def test_experts_with_a_corrected_router_and_a_latent(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 4}
    reference = write_tiny_model(tmp_path, "glm4_moe_lite", **LATENT, **experts)
    correction = reference.get_buffer(name := "model.layers.1.mlp.gate.e_score_correction_bias").normal_()
    edit_tensors(tmp_path, {name: correction})
    assert_scores_match(LocalEngine(tmp_path, dtype="float32"), reference)


def test_the_text_model_beside_a_vision_tower(tmp_path):
    torch.manual_seed(0)
    vision = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text = SHAPE | {"model_type": "mistral", "head_dim": 16, "initializer_range": 0.2}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision | {"num_attention_heads": 2})
    reference = transformers.Mistral3ForConditionalGeneration(config).eval()
    reference.save_pretrained(tmp_path)
    write_tokenizer(tmp_path, VOCAB)
    assert_scores_match(engine := LocalEngine(tmp_path, dtype="float32"), reference)
    assert engine.description.parameters == reference.model.language_model.num_parameters()


def test_the_plan_of_a_published_config(tmp_path):
    """The sizes of Gemma 2B, in a type whose head is tied by default."""
    config = {"model_type": "vaultgemma", "vocab_size": 256000, "hidden_size": 2048, "intermediate_size": 16384}
    config |= {"num_hidden_layers": 18, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256}
    config |= {"layer_types": ["full_attention"] * 18}
    (tmp_path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    model = outline(tmp_path).model
    memory = model.ranks[0].memory
    assert (model.parameters, model.default_length) == (2_506_172_416, 8192)
    assert memory.weights == pytest.approx(2 * model.parameters, rel=1e-4)
    assert memory.per_cached_token == 18 * 2 * 256 * 2
    assert memory.buffers["activations"].per_step_token > 3 * 16384 * 2  # The gate, the up and their product.
