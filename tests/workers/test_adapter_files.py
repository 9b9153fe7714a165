"""What the library makes of an adapter's files, and what it refuses. test_adapters.py holds the results to peft's."""

import json
import os
import queue
import shutil
import threading

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from cypris_proto.adapters import AdapterSource
from cypris_proto.config import AdapterConfig, ModelConfig
from cypris_proto.errors import StartupError
from cypris_proto.worker_messages import ReadAdapter
from cypris_workers.adapters import own_text, text_reader
from cypris_workers.adapters.library import Base, Library
from cypris_workers.adapters.limits import settle_limits
from cypris_workers.checkpoint.opening import open_checkpoint
from cypris_workers.loading.matching import Whole, match_weights
from cypris_workers.models.families import read_family
from cypris_workers.random_checkpoint.tokenizer import CHAT_TEMPLATE
from tests.support.adapters import ADDED_TOKENS, OWN_TEMPLATE, write_lora, write_lora_with_tokens, write_soft_prompt
from tests.support.gguf_files import write_gguf
from tests.support.models import VOCAB, edit_json, write_tiny_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
EMBEDDING, HEAD = "base_model.model.model.embed_tokens", "base_model.model.lm_head"


class Shelf(dict):
    """In place of a bank."""

    def keep(self, adapter, weights):
        self[adapter] = weights
        return 1

    def drop(self, adapter):
        self.pop(adapter, None)


class Reader:
    def __init__(self, base, speaks=False, shelf=None, **options):
        model = ModelConfig(model=str(base), **options)
        checkpoint = open_checkpoint(model)
        family = read_family(checkpoint.config)
        whole, weights = match_weights(checkpoint, Whole.of(family, family.decoder(model)))
        self.text = checkpoint.text(model, whole.config.vocab_size) if speaks else None
        self.shelf = Shelf() if shelf is None else shelf
        limits = settle_limits(AdapterConfig(enable_lora=True, lora_extra_vocab_size=8), model)
        self.library = Library(self.shelf, Base(checkpoint, whole, weights, self.text), model, limits)

    def describe(self, path, kind="lora"):
        return self.library.load(1, AdapterSource(kind, "mine", str(path)))

    def weights(self, path):
        self.describe(path)
        return self.shelf[1]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    model = write_tiny_model(folder / "base")
    write_lora(folder / "plain", model, target_modules=["q_proj", "down_proj"])
    write_lora_with_tokens(folder / "tokens", folder / "base")
    write_soft_prompt(folder / "soft", model)
    return folder


@pytest.fixture(scope="module")
def reader(written):
    return Reader(written / "base")


@pytest.fixture
def plain(written, tmp_path):
    return shutil.copytree(written / "plain", tmp_path / "plain")


@pytest.fixture
def tables(written):
    weights = load_file(written / "base" / "model.safetensors")
    return {f"{EMBEDDING}.weight": weights["model.embed_tokens.weight"], f"{HEAD}.weight": weights["lm_head.weight"]}


@pytest.fixture
def in_process(monkeypatch):
    """Spares a test the start of a process."""
    monkeypatch.setattr(text_reader, "_ask_child", own_text.gather_text)


def edit_weights(folder, changes):
    """A value of None removes its tensor."""
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)


def rename_weights(folder, old, new):
    save_file(
        {key.replace(old, new): each.clone() for key, each in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS
    )


def pair(path, outputs=64, inputs=64):
    return {f"{path}.lora_A.weight": torch.ones(4, inputs), f"{path}.lora_B.weight": torch.ones(outputs, 4)}


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("use_dora", True, "use_dora, but DoRA"),
        ("lora_bias", True, "lora_bias"),
        ("alora_invocation_tokens", [5, 6], "alora_invocation_tokens"),
        ("layer_replication", [[0, 2], [1, 2]], "layer_replication"),
        ("target_parameters", ["experts.down_proj"], "target_parameters"),
        ("use_next_years_idea", {"strength": 2}, "use_next_years_idea"),
        ("init_lora_weights", "pissa_niter_4", "init_lora_weights 'pissa_niter_4'"),
        ("init_lora_weights", "loftq", "init_lora_weights 'loftq'"),
        ("peft_type", "PREFIX_TUNING", "peft_type PREFIX_TUNING"),
        ("peft_type", "PROMPT_TUNING", "--prompt-adapters"),
        ("task_type", "SEQ_CLS", "task_type SEQ_CLS"),
        ("r", 0, r"\$\.r"),
        ("r", 8, r"lora_A.weight .* shape \[4, \d+\], but .* imply \[8, "),
        ("r", 32, "rank 32, and --max-lora-rank is 16"),
        ("lora_alpha", float("nan"), "alpha nan"),
        ("rank_pattern", {"q_proj(": 4}, "pattern that cannot be matched"),
        ("target_modules", ["query"], "which the target_modules .* leaves out"),
        ("target_modules", ".*q_proj", "down_proj, which the target_modules"),
        ("exclude_modules", ["q_proj"], "q_proj, which the exclude_modules"),
        ("layers_to_transform", 0, "layers.1.* the layers_to_transform"),
    ],
)
def test_an_option_is_refused_by_name(reader, plain, option, value, words):
    edit_json(plain / CONFIG, **{option: value})
    with pytest.raises(StartupError, match=words):
        reader.describe(plain)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "lacks lora_B of model.layers.0.self_attn.q_proj"),
        ({f"{QUERY}.lora_B.weight": torch.ones(32, 4)}, r"q_proj.lora_B.weight .* \[32, 4\], but .* \[64, 4\]"),
        ({f"{QUERY}.lora_B.weight": torch.full((64, 4), torch.nan)}, "q_proj.lora_B.weight .* not finite"),
        ({f"{QUERY}.lora_B.weight": torch.ones(64, 4, dtype=torch.int8)}, "lora_B.weight .* is int8"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector .* no tensor of a plain LoRA"),
        ({f"{QUERY}.base_layer.bias": torch.ones(64)}, "base_layer.bias, but trained biases"),
        ({"base_model.model.model.norm.weight": torch.ones(64)}, "norm.weight, but modules_to_save"),
        (pair(QUERY.replace(".0.", ".2.")), "another model: this one has no model.layers.2.self_attn.q_proj"),
        (pair("model.layers.0.mlp.experts.3.up_proj"), "adapts model.layers.0.mlp.experts.3.up_proj, but"),
        (pair(QUERY.replace(".model.model.", ".model.")), "under two names"),
        ({f"{EMBEDDING}.weight": torch.ones(VOCAB, 64)}, "more rows of the embedding than the 8 of --lora-extra"),
        ({f"{EMBEDDING}.weight": torch.ones(VOCAB + 9, 64)}, "adds 9 tokens, and --lora-extra-vocab-size is 8"),
        ({f"{EMBEDDING}.weight": torch.ones(VOCAB, 32)}, r"\[320, 32\], but .* \[any, 64\]"),
        ({f"{EMBEDDING}.weight": torch.ones(321, 64), f"{HEAD}.weight": torch.ones(322, 64)}, "321 and 322 tokens"),
        (pair(HEAD, VOCAB + 2), "adds the token 320, but has no row of the embedding"),
        ({f"{EMBEDDING}.token_adapter.trainable_tokens_delta": torch.ones(2, 64)}, "trainable_token_indices"),
    ],
)
def test_a_tensor_is_refused_by_name(reader, plain, changes, words):
    edit_weights(plain, changes)
    with pytest.raises(StartupError, match=words):
        reader.describe(plain)


def test_an_adapter_that_matches_no_layer_is_refused(reader, plain):
    rename_weights(plain, ".layers.", ".blocks.")
    with pytest.raises(StartupError, match=r"matches no layer of the model: this one has no model\.blocks\.0"):
        reader.describe(plain)
    save_file({}, plain / WEIGHTS)
    with pytest.raises(StartupError, match="matches no layer"):
        reader.describe(plain)


def test_missing_damaged_and_huge_files_are_refused(reader, written, plain):
    def refuses(path, words, kind="lora"):
        with pytest.raises(StartupError, match=words):
            reader.describe(path, kind)

    refuses(plain / "absent", "absent does not exist")
    refuses(plain / WEIGHTS, "is a file: give the folder")
    refuses(written / "base", "has no adapter_config.json")
    refuses(plain, "peft_type LORA: load it with --lora-modules", "soft prompt")
    os.truncate(plain / WEIGHTS, (plain / WEIGHTS).stat().st_size - 1)
    refuses(plain, "is cut short")
    (plain / WEIGHTS).write_bytes((2**24).to_bytes(8, "little") + bytes(2**24))
    refuses(plain, "header .* is larger than the limit")
    (plain / WEIGHTS).unlink()
    refuses(plain, "has no adapter_model.safetensors or adapter_model.bin")
    torch.save({"weight": threading.get_ident}, plain / "adapter_model.bin")
    refuses(plain, "could run anything")
    edit_json(plain / CONFIG, revision="x" * 2**20)
    refuses(plain, "adapter_config.json is larger than the limit")


def test_other_spellings_give_the_same_adapter(reader, plain):
    digest = reader.describe(plain).digest
    early = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "enable_lora": None, "merge_weights": False, "bias": "all"}
    early |= {"task_type": "CAUSAL_LM", "lorap_emb_lr": 1e-6, "use_next_years_idea": False, "init_lora_weights": "eva"}
    (plain / CONFIG).write_text(json.dumps(early, indent=2), encoding="utf-8-sig", newline="\r\n")
    rename_weights(plain, "model.layers", "model.language_model.layers")
    rename_weights(plain, ".weight", ".default.weight")
    torch.save(
        {key: each.T.contiguous().T for key, each in load_file(plain / WEIGHTS).items()}, plain / "adapter_model.bin"
    )
    (plain / WEIGHTS).unlink()
    assert reader.describe(plain).digest == digest


def test_the_digest_follows_weights_and_scales(reader, plain):
    digests = {reader.describe(plain).digest}
    edit_json(plain / CONFIG, alpha_pattern={r"1\.mlp\.down_proj": 9})
    digests.add(reader.describe(plain).digest)
    edit_weights(plain, pair(QUERY))
    assert len({*digests, reader.describe(plain).digest}) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_changed_rows_of_a_saved_table_are_kept(reader, plain, tables, dtype):
    tables[f"{HEAD}.weight"][[7, 300]] += 0.01
    edit_weights(plain, {key: table.to(dtype) for key, table in tables.items()})
    lora = reader.weights(plain)
    assert lora.embedding_rows is None and lora.head_rows.ids.tolist() == [7, 300]
    assert torch.equal(lora.head_rows.rows, tables[f"{HEAD}.weight"][[7, 300]].to(dtype).float())


@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q8_0, Type.F16], ids=lambda kind: kind.name)
def test_the_error_of_a_quantized_table_is_no_change(plain, tables, kind, tmp_path):
    base = write_gguf(tmp_path / "model.gguf", write_tiny_model(tmp_path / "original"), lambda key: kind)
    tables[f"{EMBEDDING}.weight"][300] *= -1
    edit_weights(plain, tables)
    lora = Reader(base).weights(plain)
    assert lora.embedding_rows.ids.tolist() == [300] and lora.head_rows is None


def test_a_soft_prompt_is_checked(reader, written, tmp_path):
    soft = shutil.copytree(written / "soft", tmp_path / "soft")
    assert reader.describe(soft, "soft prompt").virtual_tokens == 6
    for tensor, words in [(torch.ones(6, 32), r"\[6, 64\]"), (torch.full((6, 64), torch.inf), "not finite")]:
        edit_weights(soft, {"prompt_embeddings": tensor})
        with pytest.raises(StartupError, match=words):
            reader.describe(soft, "soft prompt")
    edit_json(soft / CONFIG, num_virtual_tokens=129)
    with pytest.raises(StartupError, match="129 virtual tokens, and --max-prompt-adapter-token is 128"):
        reader.describe(soft, "soft prompt")


def test_limits_follow_the_adapters_that_are_named(written, plain):
    model, off = ModelConfig(model=str(written / "base")), AdapterConfig()
    edit_json(plain / CONFIG, rank_pattern={"q_proj": 24})
    named = {"lora_modules": (f"a={plain}",), "prompt_adapters": (f"b={written / 'soft'}",)}
    settled = settle_limits(AdapterConfig(**named), model)
    assert (settled.max_lora_rank, settled.max_prompt_adapter_token) == (24, 128)
    assert settle_limits(AdapterConfig(**named, max_lora_rank=8), model).max_lora_rank == 8
    assert settle_limits(off, model) is off
    with pytest.raises(StartupError, match=r"the adapter 'lost': the folder .* does not exist"):
        settle_limits(AdapterConfig(lora_modules=(f"lost={plain / 'absent'}",)), model)
    with pytest.raises(StartupError, match=r"the adapter 'lost': the folder .* does not exist"):
        settle_limits(AdapterConfig(lora_modules=("lost=~no-such-user/a",)), model)
    with pytest.raises(StartupError, match="the adapter 'a': it has rank 4, and --max-lora-rank is 2"):
        settle_limits(AdapterConfig(**named, max_lora_rank=2), model)
    with pytest.raises(StartupError, match="the adapter 'b': it has 6 virtual tokens"):
        settle_limits(AdapterConfig(**named, max_prompt_adapter_token=5), model)


@pytest.mark.usefixtures("in_process")
def test_a_template_that_no_chat_could_use_is_not_served(written, plain):
    speaker = Reader(written / "base", speaks=True)
    (plain / "chat_template.jinja").write_text("")
    assert speaker.describe(plain).text is None
    shutil.copy(written / "tokens" / "tokenizer.json", plain)
    assert speaker.describe(plain).text.vocab_size == VOCAB
    (plain / "chat_template.jinja").write_text(OWN_TEMPLATE)
    with pytest.raises(StartupError, match=r"writes the added token '<\|turn\|>'.*save_embedding_layers"):
        speaker.describe(plain)


def test_its_own_tokenizer_template_and_end_token(reader, written):
    description = Reader(written / "base", speaks=True).describe(written / "tokens")
    text, quiet = description.text, reader.describe(written / "tokens")
    assert (text.vocab_size, text.end_tokens) == (VOCAB + 3, [1, VOCAB + 1])
    assert (text.tokenizer.chat_template, text.tokenizer.special_tokens["eos_token"]) == (OWN_TEMPLATE, ADDED_TOKENS[1])
    assert Tokenizer.from_str(text.tokenizer.definition.decode()).encode(ADDED_TOKENS[2]).ids == [VOCAB + 2]
    assert (quiet.text, quiet.digest) == (None, description.digest)


def test_a_broken_tokenizer_is_refused(written, plain):
    (plain / "tokenizer.json").write_text("{}")
    with pytest.raises(StartupError, match=r"tokenizer\.json is not a tokenizer"):
        Reader(written / "base", speaks=True).describe(plain)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("template", [None, "{{ messages }}"])
def test_a_trainers_copy_of_the_tokenizer_is_the_bases(written, plain, template):
    speaker = Reader(written / "base", speaks=True, chat_template=template)
    assert speaker.describe(plain).text is None
    tokenizer = transformers.AutoTokenizer.from_pretrained(written / "base")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "bc"], padding=True, truncation=True, max_length=8)
    tokenizer.save_pretrained(plain)
    assert speaker.describe(plain).text is None


@pytest.mark.usefixtures("in_process")
def test_what_its_text_lacks_is_the_bases(written, plain):
    speaker = Reader(written / "base", speaks=True)
    (plain / "generation_config.json").write_text('{"eos_token_id": [9, 400], "temperature": 0.5}')
    text = speaker.describe(plain).text
    assert (text.tokenizer, text.end_tokens) == (speaker.text.tokenizer, [1, 9])
    assert text.sampling_defaults == {"temperature": 0.5}

    (plain / "added_tokens.json").write_text('{"<b>": 321, "<a>": 320}')
    files = speaker.describe(plain).text.tokenizer
    assert Tokenizer.from_str(files.definition.decode()).encode("<a><b>").ids == [320, 321]
    assert files.chat_template == CHAT_TEMPLATE
    (plain / "chat_template.jinja").write_text(OWN_TEMPLATE, encoding="utf-8-sig")
    assert speaker.describe(plain).text.tokenizer.chat_template == OWN_TEMPLATE
    (plain / "added_tokens.json").write_text('{"<a>": 400}')
    with pytest.raises(StartupError, match="'<a>' the id 400"):
        speaker.describe(plain)


def test_reading_in_the_background_reports_faults_and_heeds_drops(written):
    entered, may_keep, reports = threading.Event(), threading.Event(), queue.SimpleQueue()

    class SlowShelf(Shelf):
        def keep(self, adapter, weights):
            entered.set()
            assert may_keep.wait(60)
            return super().keep(adapter, weights) // (adapter != 4)

    def read(adapter, name):
        reader.library.read(ReadAdapter(adapter, AdapterSource("lora", name, str(written / name))), reports.put)

    reader = Reader(written / "base", shelf=SlowShelf())
    read(1, "plain")
    assert entered.wait(60)
    read(2, "absent")
    assert "absent does not exist" in reports.get(timeout=60).fault
    reader.library.drop(1)
    reader.library.drop(2)
    may_keep.set()
    assert reports.get(timeout=60).id == 1 and not reader.shelf
    read(3, "plain")
    assert reports.get(timeout=60).description and list(reader.shelf) == [3]
    read(4, "plain")
    assert reports.get(timeout=60).fault.startswith("ZeroDivisionError")
