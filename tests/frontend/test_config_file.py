"""--config files as people save them, and the flags of other servers."""

import argparse
import contextlib
import logging
import random
import re
import shlex
import sys

import pytest

from cypris.cli.engine_options import ENGINE_GROUPS, read_engine_options
from cypris.cli.flags import read_group
from cypris.cli.legacy import FOREIGN, check_legacy_flags
from cypris.cli.main import main
from cypris.cli.parsing import RUN_GROUPS, parse
from cypris_proto.config import HttpConfig
from cypris_proto.errors import StartupError

SECRET = "sk-hush-hush"
SAME_FLAGS = "org/m --port 0 --seed 0 -gmu 0.8 --enforce-eager --api-keys a b --max-model-len 4096"
FLAT = """\
# A comment, é
model: org/m  # And another
port: 0
seed: "0"
gpu-memory-utilization: '0.8'
enforce_eager: Yes
api-key: [a, b]
max_model_len: 4K
"""
SECTIONS = """\
basic_args:
  - model: org/m
  - served_model_name:
  - launch_kobold_api: true
  - max_model_len: 4096
  - tensor_parallel_size: 0
  - gpu_memory_utilization: .8

  - enforce_eager: true
  - quantization: false
  - tokenizer: None
api_args:
  - api_keys:
    - a
    - b
  - chat_template: ""
  - port: 0
speculative_args:
lora_args:
  - enable_lora: false
  - lora_modules:
    - lora1:
    - lora2:
  - max_lora_rank: 64
advanced_args:
  - seed: 0
  - deepspeed_fp_bits: 0
  - rope_scaling:
"""
MAPS = """\
model:
  model: org/m
  seed: 0
engine: {gmu: 8e-1, enforce-eager: on, --max-model-len: 4096.0}
server:
  port:\t0\t
  api_keys: '["a", "b"]'
"""


def read(line):
    arguments = parse(argparse.ArgumentParser(), shlex.split(line), RUN_GROUPS)
    return *read_engine_options(arguments), read_group(arguments, HttpConfig)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Reads a command line with ~/c.yaml, which holds the text."""
    monkeypatch.setenv("HOME", str(tmp_path))

    def save_and_read(text, line="", encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return read(f"{line} --config ~/c.yaml")

    return save_and_read


@pytest.mark.parametrize("text", [FLAT, SECTIONS, MAPS, f"---\n{FLAT}---\nport: 0\nmodel:\n---\n"])
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_each_shape_equals_its_flags(saved, text, encoding, line_end):
    assert saved(text.replace("\n", line_end), encoding=encoding) == read(SAME_FLAGS)


@pytest.mark.parametrize("text", ["", "# Nothing\n", "---\n", "{}", "lora_args:\n"])
def test_an_empty_file_sets_nothing(saved, text):
    assert saved(text, "m") == read("m")


@pytest.mark.parametrize("word", ["no", "none", "1e5", "0123", "1.10", "0", "12:30", "2024-01-02", "0x1F", "a#b"])
def test_text_stays_as_written(saved, word):
    model, *_, http = saved(f"model: {word}\nrevision: {word}\napi_keys: {word}\nserved_model_name: [x, {word}]")
    assert (model.model, model.revision, *http.api_keys, model.served_model_name[1]) == (word,) * 4


@pytest.mark.parametrize(
    ("word", "tokens"), [("0123", 123), ("1e5", 100000), ("32k", 32000), ("32K", 32768), ("1.5k", 1500), ("auto", None)]
)
def test_the_spellings_of_a_length(saved, word, tokens):
    assert saved(f"max_model_len: {word}", "m")[1].max_model_len == tokens


@pytest.mark.parametrize(
    "value",
    [
        '{"rope_theta": 1e6, "type": "yarn", "factor": 4.0, "truncate": false}',
        """'{"rope_theta": 1e6, "type": "yarn", "factor": 4.0, "truncate": false}'""",
        "\n  rope_theta: 1e6\n  type: yarn\n  factor: '4'\n  truncate: False",
    ],
)
def test_rope_scaling_as_json_or_as_a_map(saved, value):
    model = saved(f"rope_scaling: {value}", "m")[0]
    assert model.rope_scaling == {"rope_theta": 1e6, "type": "yarn", "factor": 4, "truncate": False}
    assert model.rope_theta is None


def test_a_flag_beats_a_variable_which_beats_the_file(saved, monkeypatch):
    text = "model: file\nhost: file\nroot_path: file\nresponse_role: file\napi_keys: file\nenforce_eager: true"
    for name in ("CYPRIS_HOST", "CYPRIS_ROOT_PATH"):
        monkeypatch.setenv(name, "variable")
    model, engine, _, http = saved(text, "flag --host flag --no-enforce-eager")
    assert (model.model, engine.enforce_eager) == ("flag", False)
    assert http == HttpConfig(host="flag", root_path="variable", response_role="file", api_keys=("file",))
    assert saved(text, "--api-key flag")[3].api_keys == ("flag",)
    monkeypatch.setenv("APHRODITE_API_KEY", "winner")
    assert saved(text, "--api-key flag")[3].api_keys == ("winner",)


def test_each_command_takes_its_part_of_one_file(tmp_path):
    (path := tmp_path / "c.yaml").write_text(FLAT)
    engine = parse(argparse.ArgumentParser(), ["--config", str(path)], ENGINE_GROUPS)
    frontend = parse(argparse.ArgumentParser(), ["--config", str(path)], [HttpConfig])
    assert (*read_engine_options(engine), read_group(frontend, HttpConfig)) == read(SAME_FLAGS)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\nmax_modle_len: 5", "line 2: there is no option 'max_modle_len': did you mean 'max_model_len'"),
        ("basic_args:\n- prot: 1", "line 2: .*did you mean 'port'"),
        (f"api_kyes:\n- {SECRET}", "line 1: .*did you mean 'api_keys'"),
        ("rope_scalng:\n  type: yarn", "line 1: .*did you mean 'rope_scaling'"),
        ("speculativ_config: {model: draft}", "did you mean 'speculative_config'"),
        ("speculative_config: {modle: draft}", "line 1: speculative_config has no key 'modle': did you mean 'model'"),
        ("hf_overrides:\n  rope_theta: 5", "line 1: hf_overrides is not supported"),
        ("lora_args:\n- enable_lora: true\n- max_loras: many", "line 3: max_loras: 'many' is not a whole number"),
        ("lora_args:\n- lora_modules:\n  - one:\n  - two: [/x]", "line 2: lora_modules: .*path are text"),
        ("tokenizer-mode: mistral", "line 1: tokenizer_mode mistral is not supported"),
        (f"hf_token: {SECRET}", "line 1: hf_token is not supported: set HF_TOKEN"),
        ("port: web", "line 1: port: 'web' is not a whole number"),
        ("max_model_len: 32,768", "line 1: max_model_len: '32,768' is not a whole number"),
        ("enforce_eager: maybe", "line 1: enforce_eager: 'maybe' is neither true nor false"),
        ("port: [1, 2]", "line 1: port takes one value"),
        ("chat_template: {{ messages }}", "line 1: chat_template takes one value .*needs quotes"),
        (f"api_keys: a\nx:\n  api-key: {SECRET}", "line 3: api_key is set twice.*line 1"),
        ("port: 1\n---\nport: 2", "line 3: port is set twice"),
        ("basic_args:\n\t- port: 1", "line 2: YAML is indented with spaces"),
        (f"api_keys:{SECRET}", "line 1: write a colon and a space"),
        (f"api_keys:{SECRET}\n\nport: 1", "line 1: write a colon and a space"),
        (f"port: 1\napi_keys:{SECRET}\nseed: 1", "line 2: write a colon and a space"),
        (f"api_args:\n  - port: 1\n  - api_keys:{SECRET}", "line 3: write a colon and a space"),
        (f"api_args:\n  - api_keys:{SECRET}", "line 2: write a colon and a space"),
        (f"api_args:\n  api_keys:{SECRET}", "line 2: write a colon and a space"),
        ("port: 1\nseed:\xa01\nhost: a", "line 2: replace the no-break spaces"),
        ("```yaml\nport: 1\n```", "line 1: remove the lines of backticks"),
        (f"api_keys = {SECRET}", "line 1: write a colon and a space"),
        (f"{{api_keys:{SECRET}}}", "line 1: expected key: value"),
        (f"api_keys: {{{SECRET}}}", "line 1: api_keys takes one value or a list"),
        (f"api_keys: *{SECRET}", "line 1: not valid YAML"),
        (f"api_keys: &{SECRET}", "line 1: a value that starts with & needs quotes"),
        (f"api_keys: !{SECRET}", "line 1: YAML tags are not read"),
        (f'port: 1\napi_keys: "{SECRET}\nseed: 1', "line 2: not valid YAML"),
        (f"api_keys: '[{SECRET}'", "line 1: api_keys: JSON is malformed"),
        (f"engine_key: {SECRET}: x", "line 1: not valid YAML"),
        ("model: !!python/name:os.getcwd", "line 1: YAML tags are not read"),
        ("config: other.yaml", "there is no option 'config'"),
        ("port: 1\0", "has control characters"),
        pytest.param("#" * 2**20 + "\n", "larger than the limit", id="long"),
        ("a: " + "[" * 17 + "]" * 17, "nested more than 16 deep"),
        pytest.param("a: " + "[" * 10**5, "line 1: .*nest", id="deep"),
        ("a: &a [*a]", "with its aliases"),
        pytest.param("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "aliases"),
    ],
)
def test_a_fault_is_named_with_its_place_and_without_secrets(saved, text, cause):
    with pytest.raises(StartupError, match=cause) as refusal:
        saved(text, "m")
    assert "c.yaml" in str(refusal.value) and "hush" not in str(refusal.value)


def test_any_damage_is_read_or_refused(saved):
    draw, outcomes = random.Random(0), 0
    for _ in range(100):
        text = list(draw.choice([FLAT, SECTIONS, MAPS]))
        for _ in range(draw.randint(1, 3)):
            text[draw.randrange(len(text))] = draw.choice(["", "? ", "- ", *"\n\t :[]{}&*!|>'\"#%,"])
        with contextlib.suppress(StartupError):
            outcomes += bool(saved("".join(text)))
    assert 0 < outcomes < 100


def test_other_servers_flags_pass_unless_they_ask_for_what_is_missing(caplog):
    caplog.set_level(logging.INFO)
    line = (
        "--tokenizer-mode auto --max-seq-len-to-capture 8192 --no-enable-lora --uvicorn_log_level=warning -O3 "
        "--cuda-graph-sizes 1 2 --enable-auto-tool-choice false --speculative-config {} --launch-kobold-api m"
    )
    assert read(line) == read("m")
    assert len(caplog.records) == 1 and "--max-seq-len-to-capture, --cuda-graph-sizes (" in caplog.text
    words = {flag: f"{flag.spelling} {'' if flag.is_switch else '7'}" for flag in FOREIGN}
    assert read(" ".join(["m", *(words[flag] for flag in FOREIGN if flag.is_retired)])) == read("m")
    for flag in (flag for flag in FOREIGN if not flag.is_retired):
        with pytest.raises(StartupError, match=f"{flag.spelling}( 7)? is not supported"):
            read(f"m --enable-lora --speculative-model [ngram] {words[flag]}")


def test_the_parsers_take_vllms_names_and_any_word_for_off():
    named = read("m --enable-auto-tool-choice --tool-call-parser llama3_json --reasoning-parser deepseek-r1")[0]
    assert (named.tool_call_parser, named.reasoning_parser) == ("llama3_json", "deepseek_r1")
    for word in ("None", "null", "{}", "[]", "false", "no", "OFF", "0"):
        off = read(f"m --tool-call-parser {word} --reasoning-parser={word}")[0]
        assert off.tool_call_parser == off.reasoning_parser == "none"
    assert read("m --tool-call-parser=") == read("m")
    with pytest.raises(StartupError, match=r"'pythonic' is not one of auto, .*hermes"):
        read("m --tool-call-parser pythonic")


def test_a_frontend_takes_the_parsers_only_when_they_are_off(tmp_path):
    def notice(line):
        return check_legacy_flags(parse(argparse.ArgumentParser(), shlex.split(line), [HttpConfig]))

    assert "--tool-call-parser" in notice("--tool-call-parser none --reasoning-parser=")
    (tmp_path / "c.yaml").write_text("tool-call-parser: hermes")
    assert notice(f"--config {tmp_path}/c.yaml") is None
    with pytest.raises(StartupError, match="--reasoning-parser is a flag of cypris engine"):
        notice("--reasoning-parser qwen3")


def test_the_ways_to_turn_the_prefix_cache_off(saved):
    off = [read("m --no-enable-prefix-caching"), read("--context-shift false m")]
    off += [saved("enable_prefix_caching: false", "m"), saved("no-enable-prefix-caching: true", "m")]
    assert not any(each[1].enable_prefix_caching for each in off)
    assert read("--context-shift m") == read("m --enable-prefix-caching=sure") == read("m")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sevre m", "there is no command 'sevre': did you mean 'serve'"),
        ("run --max-modle-len 5 m", "there is no flag '--max-modle-len': did you mean '--max-model-len'"),
        (f"run m --api-kye={SECRET}", "did you mean '--api-key'"),
        (f"plan m --api-kye {SECRET}", "did you mean '--api-key'"),
        ("run m --lora-modules a=b a=d", "--lora-modules: two adapters are named 'a'"),
        ("frontend --middleware a.b", "--middleware is not supported"),
        ("engine m --port 1", "--port is a flag of cypris run, but not of this command"),
        ("run m --ssl-cert-reqs 2", "needs --ssl-certfile and --ssl-ca-certs"),
        ("run m n", "'n' belongs to no flag"),
        ("yaml", "give the file first"),
        ("yaml /no/such.yaml", "cannot read /no/such.yaml"),
        ("run-batch --config /no/such.yaml", "cannot read /no/such.yaml"),
    ],
)
def test_a_command_line_that_is_not_understood(line, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cypris", *line.split()])
    for module in ("serve", "plan"):
        monkeypatch.setattr(f"cypris.cli.{module}.configure_logging", lambda *_: None)
    with pytest.raises(SystemExit) as ending:
        main()
    said = capsys.readouterr().err
    assert cause in said and "hush" not in said
    assert ending.value.code == (2 if re.search("did you mean|flag", cause) else 1)
