import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from cypris_kernels.paged import PagedKV, Tokens
from cypris_proto.config import ModelConfig, ParallelConfig
from cypris_proto.description import Sizes
from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.opening import open_checkpoint
from cypris_workers.checkpoint.outline import outline_checkpoint
from cypris_workers.layers.batch import Batch
from cypris_workers.parallel.peers import Peers
from cypris_workers.runner.state.kv_store import KVStore
from cypris_workers.speculation.eagle import HeadLoader, is_eagle_head, refuse_other_heads
from tests.support.eagle import TAPS_KEY, ReferenceHead, write_head
from tests.support.families import CASES
from tests.support.loaded import open_loader
from tests.support.models import VOCAB, edit_json, edit_tensors, write_tiny_model
from tests.support.paged import paged_step
from tests.support.threaded_ranks import ThreadedRanks

TOKENS = torch.randint(VOCAB, (41,), generator=torch.Generator().manual_seed(0)).tolist()
LAYERS, PAGE, STEPS = 8, 16, 4
BOTH_TABLES = ("embed_tokens", "lm_head")
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 32}
HEADS = {
    "the first heads": {"layout": "eagle", "draft_vocab_size": 100},
    "narrower than its target": {"hidden_size": 48, "target_hidden_size": 64, "head_dim": 8, "tables": BOTH_TABLES},
    "SpecForge's EAGLE-3.1": {"draft_vocab_size": 100, "fc_norm": True, "norm_output": True, "rope_theta": 50.0},
    "the target's tables": {"tables": (), "rope_scaling": LLAMA3_ROPE, "attention_bias": True},
    "speculators": {"layout": "speculators", "draft_vocab_size": 100, "norm_before_residual": True},
    "speculators, qwen3 with a window": {"layout": "speculators", "tables": BOTH_TABLES, "model_type": "qwen3"}
    | {"norm_before_fc": True, TAPS_KEY: [0, 1, 6, 7], "layer_types": ["sliding_attention"], "sliding_window": 9},
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its folder, and transformers' model."""
    return (folder := tmp_path_factory.mktemp("target")), write_tiny_model(folder, num_hidden_layers=LAYERS)


def open_head(folder, target_folder, peers=None, opener=open_checkpoint, target_options=(), **options):
    loader = open_loader(target_folder, peers, dtype="float32", **dict(target_options))
    model, setup, config = loader.allocate(), loader.setup, ModelConfig(model=str(folder), **options)
    loader.fill()
    return HeadLoader(opener(config), setup.config, model, config, setup.dtype, setup.device)


def filled(loader):
    head = loader.allocate()
    loader.fill()
    loader.finish()
    return head


def chained_logits(loader, model, tokens=TOKENS):
    """The prompt goes in two chunks into scattered pages, and each draft is a step of its own."""
    head, config = filled(loader), loader.config
    states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    with torch.device(device := head.norm.weight.device):
        memory = torch.full((2, 5, config.kv_heads, PAGE, config.head_size), torch.nan)
        cache = PagedKV(*memory, torch.tensor([[3, 1, 4]], dtype=torch.int32), config.windows[0])
        angles = config.angle_tables(3 * PAGE, device)

        def run(hidden, following, length):
            shape = config.heads, config.kv_heads, config.head_size
            step = paged_step([(len(following), length)], *shape, torch.float32, PAGE)
            ids = torch.tensor(following, dtype=torch.int32)
            head.forward(Batch(ids, step.tokens, step.work, {0: cache}, angles, {}, None), hidden)

        hidden = head.fuse(torch.cat([states[tap][0] for tap in loader.taps], dim=1).to(device))
        run(hidden[:25], tokens[1:26], 25)
        run(hidden[25:], tokens[26:], len(hidden))
        lines = [head.logits(hidden[-1:].clone())]
        for step in range(1, STEPS):
            run(hidden[-1:], [int(lines[-1].argmax())], len(hidden) + step)
            lines.append(head.logits(hidden[-1:].clone()))
    return torch.cat(lines).cpu()


def assert_close(logits, expected, tolerance=2e-4):
    """A card multiplies float32 in fewer bits."""
    torch.testing.assert_close(logits, expected, rtol=0, atol=max(tolerance, 0.03 * torch.cuda.is_available()))


@pytest.mark.parametrize("name", HEADS)
def test_chained_drafts_match_the_reference(name, target, tmp_path):
    loader = open_head(write_head(target[0], tmp_path, **HEADS[name]), target[0])
    logits = chained_logits(loader, target[1])
    assert_close(logits, ReferenceHead(tmp_path, target[1]).draft_logits(TOKENS, STEPS))
    assert logits.isfinite().sum(1).tolist() == [HEADS[name].get("draft_vocab_size", VOCAB)] * STEPS
    assert is_eagle_head(json.loads((tmp_path / "config.json").read_text()))


def test_every_rank_drafts_alike_from_the_targets_split_tables(target, tmp_path):
    ranks, folder = ThreadedRanks(ParallelConfig(tensor_parallel_size=2)), write_head(target[0], tmp_path, tables=())
    expected = ReferenceHead(folder, target[1]).draft_logits(TOKENS, STEPS)
    loaders = [open_head(folder, target[0], peers, target_options={"device": "cpu"}) for peers in ranks.peers]
    for future in ranks.start([lambda own=own: chained_logits(own, target[1]) for own in loaders]):
        assert_close(future.result(), expected)


def test_a_head_that_learned_a_text_drafts_it(target, tmp_path):
    ReferenceHead(write_head(target[0], tmp_path), target[1]).learn([TOKENS])
    logits = chained_logits(open_head(tmp_path, target[0]), target[1], TOKENS[:30])
    assert logits.argmax(1).tolist()[:2] == TOKENS[30:32]


def test_a_quantized_head_stays_packed(target, tmp_path):
    plain = open_head(write_head(target[0], tmp_path), target[0])
    expected, weights = ReferenceHead(tmp_path, target[1]).draft_logits(TOKENS, 1), {}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            scale = weight.float().abs().amax(1, keepdim=True) / 448
            weights |= {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    edit_tensors(tmp_path, weights)
    packed = open_head(tmp_path, target[0])
    assert packed.weight_bytes < 0.6 * plain.weight_bytes
    assert_close(chained_logits(packed, target[1])[:1], expected, 0.3)


def test_a_token_that_an_adapter_added_is_taken_for_the_last(target, tmp_path):
    write_head(target[0], tmp_path)
    added, last = (chained_logits(open_head(tmp_path, target[0]), target[1], [*TOKENS, VOCAB + n]) for n in (5, -1))
    assert torch.equal(added, last)


@pytest.mark.parametrize("name", ["the first heads", "narrower than its target"])
def test_a_config_is_enough_for_a_plan_and_for_dummy_weights(name, target, tmp_path):
    whole = open_head(write_head(target[0], tmp_path, **HEADS[name]), target[0])
    next(path for path in tmp_path.iterdir() if path.suffix != ".json").unlink()
    assert open_head(tmp_path, target[0], opener=outline_checkpoint).weight_bytes == whole.weight_bytes
    logits = chained_logits(open_head(tmp_path, target[0], load_format="dummy"), target[1])
    assert logits.isfinite().sum(1).tolist() == [HEADS[name].get("draft_vocab_size", VOCAB)] * STEPS


def test_the_targets_rope_options_leave_the_head_alone(target, tmp_path):
    loader = open_head(write_head(target[0], tmp_path, rope_theta=50.0), target[0], rope_theta=7.0)
    assert loader.config.rotary.rope_theta == 50


@pytest.mark.parametrize(
    ("keys", "taps"),
    [
        ({}, (2, 4, 5)),
        ({TAPS_KEY: None, "eagle_config": {TAPS_KEY: []}}, (2, 4, 5)),
        ({TAPS_KEY: [6, 1, 3]}, (1, 3, 6)),
        ({"eagle_config": {TAPS_KEY: [1, 3, 6], "use_aux_hidden_state": True}}, (2, 4, 7)),
        ({"eagle_config": {TAPS_KEY: [2, 3, 6]}}, (2, 3, 6)),
    ],
)
def test_taps_are_the_inputs_of_layers(keys, taps, target, tmp_path):
    edit_json(write_head(target[0], tmp_path) / "config.json", **keys)
    assert open_head(tmp_path, target[0]).taps == taps


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"target_hidden_size": 96}, {}, "hidden size is 96, but this one's is 64"),
        ({"vocab_size": 400}, {}, "vocabulary size is 400, but this one's is 320"),
        ({"draft_vocab_size": 400}, {}, "exceeds its vocab_size"),
        ({TAPS_KEY: [2, 16, 29]}, {}, r"layers \[2, 16, 29\], but the model has 8"),
        ({TAPS_KEY: [2, 4, 8]}, {}, "output of the model's last layer"),
        ({TAPS_KEY: [2, 4]}, {}, r"fc.weight .* \[64, 192\], but the config implies \[64, 128\]"),
        ({"num_hidden_layers": 2}, {}, "has 2 layers"),
        ({"kv_lora_rank": 512}, {}, "latent attention"),
        ({"eagle_config": "yes"}, {}, "not that of an EAGLE-3 head"),
        ({"hidden_size": 32, "target_hidden_size": 64}, {}, "no embed_tokens, and the model's is 64 wide"),
        ({"fc_norm": True}, {}, "lacks fc_norm.0.weight"),
        ({}, {"midlayer.hidden_norm.weight": None}, "lacks midlayer.hidden_norm.weight"),
        ({}, {"mask_hidden": torch.ones(3)}, "does not account for: mask_hidden"),
        ({}, {"lm_head.weight": None}, "no lm_head"),
        ({}, {"d2t": None}, "no d2t"),
        ({}, {"d2t": torch.zeros(100)}, "an integer for each of the 100 tokens"),
        ({}, {"d2t": torch.full((100,), 221)}, "distinct tokens below 320"),
        ({}, {"d2t": -torch.arange(100)}, "distinct tokens below 320"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(keys, tensors, cause, target, tmp_path):
    edit_json(write_head(target[0], tmp_path, 100) / "config.json", **keys)
    edit_tensors(tmp_path, tensors)
    with pytest.raises(StartupError, match=cause):
        filled(open_head(tmp_path, target[0]))


def test_a_target_whose_layers_cannot_be_read_is_refused(target, tmp_path):
    head = write_head(target[0], tmp_path / "head")
    with pytest.raises(StartupError, match="pipeline"):
        first_stage = Peers(ParallelConfig(pipeline_parallel_size=2), 0)
        open_loader(target[0], first_stage, device="cpu", speculative_model=str(head))
    write_tiny_model(tmp_path / "other", "olmo2")
    with pytest.raises(StartupError, match="Olmo2ForCausalLM, which runs through transformers"):
        open_head(head, tmp_path / "other")


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "EAGLE-1"),
        ({"architectures": ["EagleLlama4ForCausalLM"], "num_hidden_layers": 3}, "EAGLE-1"),
        ({"draft_vocab_size": 100, "eagle_config": {"use_aux_hidden_state": False}}, "EAGLE-1"),
        ({"architectures": ..., "medusa_num_heads": 5}, "Medusa"),
        ({"architectures": ["MLPSpeculatorPreTrainedModel"], "model_type": "mlp_speculator"}, "MLP speculator"),
        ({"architectures": ["DeepseekV3ForCausalLMNextN"]}, "MTP"),
        ({"architectures": ["DFlashDraftModel"], "draft_vocab_size": 100}, "DFlash"),
    ],
)
def test_other_heads_are_refused_by_name(keys, kind, target, tmp_path):
    edit_json(write_head(target[0], tmp_path) / "config.json", **{"draft_vocab_size": ...} | keys)
    checkpoint = open_checkpoint(options := ModelConfig(model=str(tmp_path)))
    assert not is_eagle_head(checkpoint.config)
    with pytest.raises(StartupError, match=kind):
        refuse_other_heads(checkpoint, options)


def test_a_head_and_a_model_of_one_layer_are_not_refused(target, tmp_path):
    write_tiny_model(tmp_path / "model", num_hidden_layers=1)
    for folder in (tmp_path / "model", write_head(target[0], tmp_path / "head", layout="eagle")):
        checkpoint = open_checkpoint(options := ModelConfig(model=str(folder)))
        refuse_other_heads(checkpoint, options)
        assert is_eagle_head(checkpoint.config) == (folder.name == "head")


@pytest.mark.parametrize("name", ["llama 3", "command-r", "gemma 2", "gpt-2", "gpt-oss", "deepseek v3"])
def test_taps_are_the_hidden_states_of_transformers(name, tmp_path):
    model_type, settings = CASES[name]
    expected = write_tiny_model(tmp_path, model_type, **settings)(torch.tensor([TOKENS]), output_hidden_states=True)
    loader = open_loader(tmp_path, dtype="float32", device="cpu")
    model, config = loader.allocate(), loader.setup.config
    loader.fill()
    tables = torch.arange(1, 7, dtype=torch.int32).view(2, 1, 3)
    store = KVStore(loader.setup, Sizes(max_model_len=48, rows=1, step_tokens=48, page_size=PAGE, pages=6), tables)
    store.fill_out()
    ids, tapped = torch.tensor(TOKENS, dtype=torch.int32), torch.empty(len(TOKENS), len(config.windows), config.hidden)
    tokens = Tokens(torch.zeros_like(ids), torch.arange(len(ids), dtype=torch.int32))
    batch = Batch(ids, tokens, None, store.caches, config.angle_tables(48, ids.device), {}, None)
    model.forward(replace(batch, taps=tuple(enumerate(tapped.unbind(1)))), torch.empty(len(ids), config.hidden))
    torch.testing.assert_close(tapped, torch.stack(expected.hidden_states[:-1], dim=2)[0], rtol=1e-3, atol=1e-3)
