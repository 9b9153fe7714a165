import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from cypris.text.prompt_builder import PromptBuilder
from cypris_proto.config import ModelConfig
from cypris_workers.checkpoint.repository import SMALL_FILES, Repository
from cypris_workers.checkpoint.text import read_text_interface
from tests.support.models import SMOL, edit_json

LLAMA_2_STYLE = "{% for m in messages %}{{ bos_token }}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"


def write_sentencepiece_style(folder):
    """As in Llama 2 and Mistral: a space before the first word, bytes for unknown characters, and a BOS token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz[]"]
    merges = [("▁", "a"), ("t", "h"), ("▁", "th"), ("▁th", "e"), ("▁", "▁"), ("▁", "[")]
    vocabulary = {piece: token for token, piece in enumerate([*pieces, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": LLAMA_2_STYLE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    (folder / "config.json").write_text("{}")


def as_saved_by_a_trainer(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    tokenizer.save(str(folder / "tokenizer.json"))


def with_tokens_named_elsewhere(folder):
    (folder / "added_tokens.json").write_text('{"Then": 294}')
    edit_json(folder / "tokenizer_config.json", eos_token="<|end|>")


def as_saved_in_2023(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False, eos_token=...)


@pytest.fixture(
    scope="session",
    params=["byte-level", "sentencepiece", as_saved_by_a_trainer, with_tokens_named_elsewhere, as_saved_in_2023],
)
def source(request, tmp_path_factory):
    if request.param == "byte-level":
        return SMOL
    write_sentencepiece_style(folder := tmp_path_factory.mktemp("pieces"))
    if callable(request.param):
        request.param(folder)
    return str(folder)


@pytest.fixture(scope="session")
def theirs(source):
    return transformers.AutoTokenizer.from_pretrained(source)


@pytest.fixture(scope="session")
def ours(source, theirs):
    repository = Repository(source)
    folder = repository.fetch(SMALL_FILES)
    return PromptBuilder(read_text_interface(ModelConfig(model=source), repository, folder, len(theirs)))
