"""Aphrodite's and vLLM's flags that are not options here. They stay out of the help.

In the tables, a bare flag is a switch. One with = takes a value, and one with =... takes several.
"""

import argparse
import math
from collections.abc import Iterable
from dataclasses import dataclass

from cypris.cli.flags import BOOLEANS, FileValue, Given
from cypris_proto.config import MOST_GIBIBYTES
from cypris_proto.errors import StartupError

# Accepted whatever their value, by the reason why it decides nothing.
RETIRED = {
    "chunked prefill is always on": """--enable-chunked-prefill --max-num-partial-prefills= --max-long-partial-prefills=
        --long-prefill-token-threshold=""",
    "there is one block manager": "--use-v2-block-manager --disable-hybrid-kv-cache-manager",
    "pages are always hashed with SHA-256": "--prefix-caching-hash-algo=",
    "steps always overlap": """--async-scheduling --disable-async-output-proc --num-scheduler-steps=
        --multi-step-stream-outputs --scheduler-delay-factor= -sdf= --num-lookahead-slots=""",
    "a preempted request resumes from the prefix cache": "--preemption-mode=",
    "CUDA graphs serve every length": """--max-seq-len-to-capture= --max-context-len-to-capture= --cuda-graph-sizes=...
        --cudagraph-capture-sizes=... --max-cudagraph-capture-size=""",
    "there is one set of kernels, and no torch.compile": """--compilation-config= -cc= -O= --optimization-level=
        --attention-backend= --disable-cascade-attn""",
    "there is no custom all-reduce": "--disable-custom-all-reduce",
    "frontends are always processes of their own": """--disable-frontend-multiprocessing --engine-use-ray --uvloop
        --tokenizer-pool-size= --tokenizer-pool-type= --tokenizer-pool-extra-config=""",
    "the loader picks its own way": "--max-parallel-loading-workers= --use-tqdm-on-load --safetensors-load-strategy=",
    "see --logging-level and --disable-log-requests": """--uvicorn-log-level= --disable-uvicorn-access-log
        --enable-log-requests --max-log-len=""",
    "the Kobold routes are always on": "--launch-kobold-api",
    "replies always have these": "--enable-prompt-tokens-details --enable-request-id-headers",
    "no API pages are served": "--disable-fastapi-docs",
    "llguidance is the one grammar backend": "--guided-decoding-backend=",
    "tool calls and reasoning are on unless their parser is none": "--enable-auto-tool-choice --enable-reasoning",
    "a frontend always caches 1 GiB of processed images": "--mm-processor-cache-gb= --disable-mm-preprocessor-cache",
    "adapters have the model's type, and are split as its layers are": """--lora-dtype= --fully-sharded-loras
        --specialize-active-lora""",
    "drafts are verified exactly, and have their logprobs": """--typical-acceptance-sampler-posterior-threshold=
        --typical-acceptance-sampler-posterior-alpha= --disable-logprobs-during-spec-decoding=
        --speculative-disable-mqa-scorer""",
}
# Refused unless they are off, or have one of the values after the =, which say what happens here anyway.
ABSENT = {
    "start a cypris engine on each machine, and give all their addresses to cypris frontend": """--data-parallel-rank=
        --data-parallel-size-local=1 --data-parallel-start-rank= --data-parallel-address= --data-parallel-rpc-port=
        --data-parallel-backend=mp""",
    "use --frontends, or cypris engine": "--api-server-count=1 --headless",
    "requests choose, with stream_options": "--enable-force-include-usage",
    "tokens are sent as they come": "--stream-interval=1",
    "ranks split layers and stages only": """--enable-expert-parallel -ep --enable-eplb --decode-context-parallel-size=1
        --prefill-context-parallel-size=1""",
    "use --distributed-executor-backend ray": "--worker-use-ray --nnodes=1 --node-rank= --master-addr= --master-port=",
    "use --lora-modules, and -q bitsandbytes": "--qlora-adapter-name-or-path=",
    "an adapter applies to the layers that it names, in text models": """--lora-target-modules=... --default-mm-loras=
        --enable-tower-connector-lora""",
    "beside LoRA, all adapters share the model's --rope-scaling": "--long-lora-scaling-factors=",
    "beside speculation, only exact acceptance is offered": "--spec-decoding-acceptance-method=rejection_sampler",
    "llguidance is the one grammar backend": "--structured-outputs-config=",
    "they set --task": "--runner=auto,generate,pooling --convert=auto,embed,classify",
    "send images as data URLs, or see --allowed-media-domains": "--allowed-local-media-path=",
    "a prompt is text, token ids or images": "--enable-prompt-embeds",
    "the tokenizer is the Hugging Face one": "--tokenizer-mode=auto,fast,hf --skip-tokenizer-init",
    "a tokenizer's code comes from --tokenizer-revision": "--code-revision=",
    "the template itself shows whether it takes text or parts": "--chat-template-content-format=auto,string,openai",
    "a request brings chat_template_kwargs, but no template": """--default-chat-template-kwargs=
        --trust-request-chat-template""",
    "edit the model's config.json": """--hf-overrides= --hf-config-path= --config-format=auto,hf --model-impl=auto,vllm
        --disable-sliding-window""",
    "edit the model's generation_config.json": "--generation-config=auto --override-generation-config=",
    "KV scales come from the checkpoint": "--quantization-param-path= --calculate-kv-scales",
    "see --quantization and --load-format": """--deepspeed-fp-bits= --quant-llm-fp-bits= --quant-llm-exp-bits=
        --model-loader-extra-config=""",
    "set HF_TOKEN in the environment": "--hf-token=",
    "logprobs are the model's own": "--logprobs-mode=raw_logprobs",
    "requests have no priorities": "--scheduling-policy=fcfs",
    "the admin routes unload and load the model": "--allow-inline-model-loading --enable-sleep-mode",
    "see --swap-space": "--kv-transfer-config= --kv-events-config= --kv-offloading-size= --kv-offloading-backend=",
    "there are no plug-ins": """--middleware= --logits-processors=... --logits-processor-pattern= --worker-cls=auto
        --worker-extension-cls= --scheduler-cls= --additional-config= --tool-parser-plugin=""",
    "see the log and /metrics": """--otlp-traces-endpoint= --collect-detailed-traces= --ray-workers-use-nsight
        --profiler-config= --enable-log-outputs --log-config-file= --enable-server-load-tracking""",
    "put a proxy in front": "--uds= --ssl-ciphers= --enable-ssl-refresh",
}
OFF = {"", "none", "null", "{}", "[]", *(word for word, is_on in BOOLEANS.items() if not is_on)}


@dataclass(frozen=True)
class Foreign:
    spelling: str
    reason: str
    is_retired: bool
    is_switch: bool
    is_list: bool
    harmless: tuple[str, ...]


def _read_table(table: dict[str, str]) -> list[Foreign]:
    flags = []
    for reason, entries in table.items():
        for spelling, equals, values in (entry.partition("=") for entry in entries.split()):
            harmless = tuple(values.split(",")) if values.strip(".") else ()
            flags.append(Foreign(spelling, reason, table is RETIRED, not equals, values == "...", harmless))
    return flags


FOREIGN = _read_table(RETIRED) + _read_table(ABSENT)
PARSERS = {"--tool-call-parser": "tool_call_parser", "--reasoning-parser": "reasoning_parser"}


def add_legacy_flags(parser: argparse.ArgumentParser, *, has_model: bool) -> None:
    hidden = parser.add_argument_group()  # The parser itself would build a help formatter for each.
    for flag in FOREIGN:
        hidden.add_argument(
            flag.spelling, dest=flag.spelling, nargs="+" if flag.is_list else None, help=argparse.SUPPRESS
        )
    for spelling in () if has_model else PARSERS:
        hidden.add_argument(spelling, dest=spelling, help=argparse.SUPPRESS)


def is_off(word: str | list[str], harmless: tuple[str, ...] = ()) -> bool:
    return (" ".join(word) if isinstance(word, list) else word).lower() in (*OFF, *harmless)


def drop_off(given: dict[str, Given], fields: Iterable[str]) -> None:
    """Any word for off leaves these unset."""
    for field in fields:
        if field in given and is_off(given[field].word):
            del given[field]


def drop_idle(given: dict[str, Given], fields: Iterable[str], reason: str) -> list[str]:
    """Options of a feature that is off are not even parsed, so no value of theirs stops a start. Returns a note."""
    sources = [given.pop(field).source for field in fields if field in given]
    return [f"{', '.join(sources)} ({reason})"] if sources else []


def check_legacy_flags(arguments: argparse.Namespace, *, lora: bool = False, speculation: bool = False) -> str | None:
    """Refuses what would be silently lost. Returns a line to log about what is ignored."""
    ignored: dict[str, list[str]] = {}
    has_feature = {"--long-lora-scaling-factors": lora, "--spec-decoding-acceptance-method": speculation}
    for flag in FOREIGN:
        if (given := getattr(arguments, flag.spelling)) is None:
            continue
        if flag.is_retired:
            ignored.setdefault(flag.reason, []).append(flag.spelling)
        elif not has_feature.get(flag.spelling, True):
            ignored.setdefault("its feature is off", []).append(flag.spelling)
        elif not is_off(given, flag.harmless):
            name = given.source if isinstance(given, FileValue) else flag.spelling
            value = f" {given[:40]}" if flag.harmless and given.isprintable() else ""  # Others may be secrets.
            raise StartupError(f"{name}{value} is not supported: {flag.reason}")
    notes = [f"{', '.join(flags)} ({reason})" for reason, flags in ignored.items()]
    notes += _switch_parsers_off(arguments) + _forgive(arguments)
    return f"Ignoring {', '.join(notes)}." if notes else None


def _switch_parsers_off(arguments: argparse.Namespace) -> list[str]:
    """Any word for off will do. A frontend takes only those, from command lines of before there were parsers."""
    notes = []
    for spelling, name in PARSERS.items():
        if (given := getattr(arguments, name, None)) is not None and given.lower() in OFF:
            setattr(arguments, name, "none" if given else None)
        if (given := getattr(arguments, spelling, None)) is not None:
            if given.lower() not in OFF:
                raise StartupError(f"{spelling} is a flag of cypris engine, whose frontends follow it")
            notes.append(f"{spelling} (the engine's flag counts)")
    return notes


def _forgive(arguments: argparse.Namespace) -> list[str]:
    """No value of these two stops a start, since command lines from when they were ignored hold any."""
    notes = []
    if (given := getattr(arguments, "enable_prefix_caching", None)) is not None and given.lower() not in BOOLEANS:
        arguments.enable_prefix_caching = None
        notes.append(f"--enable-prefix-caching {given} (it is neither true nor false)")
    if (given := getattr(arguments, "swap_space", None)) is not None:
        try:
            gibibytes = float(given)
        except ValueError:
            gibibytes = math.nan
        if not 0 <= gibibytes <= MOST_GIBIBYTES:  # The plan cuts it down further.
            arguments.swap_space = str(MOST_GIBIBYTES if gibibytes > 0 else 0)
        if not gibibytes >= 0:
            notes.append(f"--swap-space {given} (it is not a number of GiB)")
    return notes
