"""`cypris bench`, `cypris bench checkpoint` and `cypris bench adapters`."""

import argparse
import os

from cypris.bench.workloads import GPU_WORKLOADS, INTERRUPTION, RETURNING, WORKLOADS
from cypris_proto.config import LogConfig
from cypris_proto.errors import StartupError
from cypris_proto.launch import AdaptersLaunch, CheckpointLaunch
from cypris_proto.process import Child

FORMATS = ("bf16", "gptq", "awq", "w4a16", "fp8", "q8_0", "q4_k_m")
SHAPES = "llama-8b, qwen2.5-72b-quarter, qwen3-0.6b, qwen3-14b, qwen3-moe or tiny."


def bench(parser: argparse.ArgumentParser, words: list[str]) -> int:
    if words[:1] == ["checkpoint"]:
        return _write_checkpoint(words[1:])
    if words[:1] == ["adapters"]:
        return _write_adapters(words[1:])
    known = [*WORKLOADS, INTERRUPTION, RETURNING]
    parser.epilog = "cypris bench checkpoint and cypris bench adapters write random weights: see their --help."
    parser.add_argument("workloads", nargs="*", help=f"Any of {', '.join(known)}. Default: the first six.")
    parser.add_argument("--port", type=int, default=2242, help="The server's port on this machine. Default: 2242.")
    parser.add_argument("--url", help="The server's address, if it is elsewhere.")
    parser.add_argument("--api-key", default=os.environ.get("CYPRIS_API_KEY"), help="Default: CYPRIS_API_KEY.")
    parser.add_argument("--launch", metavar="COMMAND", help="Start the server, time its start-up, and stop it after.")
    parser.add_argument("--adapters", type=_count, default=0, metavar="N", help="Spread the users over N adapters.")
    arguments = parser.parse_intermixed_args(words)
    if unknown := [name for name in arguments.workloads if name not in known]:
        raise StartupError(f"there is no workload {unknown[0]!r}: choose from {', '.join(known)}")
    from cypris.bench.load import Target, run

    url = (arguments.url or f"http://127.0.0.1:{arguments.port}").rstrip("/").removesuffix("/v1")
    run(
        Target(url, arguments.api_key), arguments.workloads or list(GPU_WORKLOADS), arguments.launch, arguments.adapters
    )
    return 0


def _write_checkpoint(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "cypris bench checkpoint", description="Write seeded random weights in a real model's shape and format."
    )
    parser.add_argument("shape", help=SHAPES)
    parser.add_argument("folder")
    parser.add_argument("--format", default="bf16", type=str.lower, choices=FORMATS, help="The last two are GGUF.")
    arguments = parser.parse_args(words)
    launch = CheckpointLaunch(LogConfig(), arguments.shape, arguments.folder, arguments.format)
    return Child("checkpoint writer", "cypris_workers.random_checkpoint", launch).wait()


def _write_adapters(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "cypris bench adapters",
        description="Write seeded random LoRA adapters for a shape, and print them as --lora-modules takes them.",
    )
    parser.add_argument("shape", help=SHAPES)
    parser.add_argument("folder")
    parser.add_argument("--count", type=_count, default=8, help="Default: 8.")
    parser.add_argument("--rank", type=_count, default=16, help="Default: 16.")
    arguments = parser.parse_args(words)
    launch = AdaptersLaunch(LogConfig(), arguments.shape, arguments.folder, arguments.count, arguments.rank)
    return Child("adapter writer", "cypris_workers.random_checkpoint.loras", launch).wait()


def _count(word: str) -> int:
    if not (word.isdecimal() and 1 <= int(word) <= 512):
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number from 1 to 512")
    return int(word)
