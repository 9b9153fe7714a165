"""Prints the kernels that a model would compile after its start, on a card that is not there. It compiles none.

Usage: python -m tests.support.late_kernels CARD FOLDER...
One that holds an EAGLE-3 `head` is also tried with adapters and with each kind of drafter.
"""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import torch
from msgspec.structs import replace
from triton.runtime.jit import JITFunction

from cypris_kernels import cpu
from cypris_proto.description import Sizes
from cypris_workers.runner import start
from cypris_workers.runner.assembly import assemble_runner
from cypris_workers.sampling.scores import LINES_AT_ONCE
from tests.support.compile_for import compile_instead_of_launching
from tests.support.loaded import describe, open_loader

SIZES = Sizes(max_model_len=256, rows=4, step_tokens=LINES_AT_ONCE, page_size=64, pages=15)


@contextlib.contextmanager
def asked_kernels():
    """Yields their names, by the keys that Triton would compile them under."""
    asked = {}

    def note(kernel, key, *_):
        asked[kernel, key] = kernel.fn.__name__

    with (
        mock.patch.object(JITFunction, "_do_compile", note),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(cpu, "takes", lambda tensor: False),
        mock.patch.object(start, "compiling_only", contextlib.nullcontext),
        torch.inference_mode(),
    ):
        yield asked


def late_kernels(folder, **options):
    """Later, the cache has other pages at another address, and prompts are scored on any number of lines."""
    loader = open_loader(folder, dtype="bfloat16", device="cpu", **options)
    state_pages = describe(loader).state_pages(SIZES.page_size)
    sizes = replace(SIZES, state_pages=state_pages, drafts=5 if loader.drafter else 0)
    runner = assemble_runner(loader, sizes)
    with asked_kernels() as early:
        start.compile_card_kernels(runner)
    assert "_decode" in early.values()
    for store in runner.kv_stores:
        store.fill_out()
    with asked_kernels() as late:
        for function, shape in runner.every_shape():
            function(shape)
        for lines in range(1, LINES_AT_ONCE + 1) if loader.abilities.generates else ():
            for adapted in runner.adapters.modes:
                rows = torch.zeros(lines, dtype=torch.int32) if adapted else None
                runner.adapters.logits(runner.network.model, runner.network.hidden[:lines].clone(), rows)
    return sorted({late[key] for key in late.keys() - early.keys()})


if __name__ == "__main__":
    compile_instead_of_launching(sys.argv[1])
    for path in map(Path, sys.argv[2:]):
        print(path.name, *late_kernels(path))
        if (head := path / "head").exists():
            drafters = ("[ngram]", str(path), str(head))
            late = [
                late_kernels(path, enable_lora=True, enable_prompt_adapter=True, speculative_model=each)
                for each in drafters
            ]
            print(f"{path.name}+extras", *sorted(set().union(*late)))
