"""Gets a runner ready, so that no request waits for a kernel to compile or for memory to be found."""

from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from cypris_kernels import cpu
from cypris_kernels.compiling import compiling_only
from cypris_proto.description import Sizes
from cypris_proto.pooling import Pool
from cypris_proto.sampling import Sampling
from cypris_proto.worker_messages import NewRow, Step
from cypris_workers.loading.rank import RankLoader
from cypris_workers.progress import progress_bar
from cypris_workers.runner.assembly import assemble_runner
from cypris_workers.runner.launching.graphs import reserve_scratch
from cypris_workers.runner.launching.transfer import reserve_pinned
from cypris_workers.runner.memory import scratch_bytes
from cypris_workers.runner.runner import Runner
from cypris_workers.runner.setup import Setup
from cypris_workers.vision.tower import Tower


def load_runner(loader: RankLoader, sizes: Sizes) -> Runner:
    """Exchanges nothing with other ranks, so each takes as long as its disk and its compiler need."""
    runner = assemble_runner(loader, sizes)
    with ThreadPoolExecutor(2) as background:  # They wait on the disk and the bus, and compiling on one core.
        jobs = [background.submit(loader.fill), background.submit(_allocate_swap_space, runner)]
        if loader.device.type == "cuda":
            compile_card_kernels(runner)
        else:
            with progress_bar("Compiling kernels", 1):
                cpu.library()
        for job in jobs:
            job.result()
    loader.finish()
    return runner


@torch.inference_mode()
def compile_card_kernels(runner: Runner) -> None:
    """Go through every shape, so that nothing compiles or loads later. The weights' values do not matter."""
    jobs = runner.every_shape()
    with progress_bar("Compiling kernels", len(jobs)) as advance, runner.setup.peers.muted(), compiling_only():
        for function, shape in jobs:
            function(shape)
            advance(1)
        for ending in (runner.pooling, runner.sampling):
            ending.compile_outside_graphs()


@torch.inference_mode()
def warm_up(runner: Runner, tower: Tower | None) -> None:
    """Before any step, on all ranks at once. No other thread may use the device meanwhile."""
    setup, sizes = runner.setup, runner.sizes
    for store in runner.kv_stores:
        store.fill_out()
    if setup.device.type == "cuda":
        reserve_pinned(max(2**17, 16 * runner.rows.tokens.shape[1]))  # The inputs, or the changes for one prompt.
        in_graphs, outside = scratch_bytes(setup, sizes)
        if setup.graphs:
            _capture_graphs(runner, in_graphs)
        reserve_scratch(outside + (tower.scratch_bytes if tower else 0))
    if tower:
        tower.warm_up()
    for step in _trial_steps(setup, sizes):
        runner.run(step).wait()


def _allocate_swap_space(runner: Runner) -> None:
    for store in runner.kv_stores:
        store.allocate_swap_space()


def _capture_graphs(runner: Runner, scratch: int) -> None:
    with progress_bar("Capturing graphs", len(jobs := runner.every_shape())) as advance:
        if runner.setup.peers.links.stage:  # NCCL connects a route when a size first needs it, which no capture allows.
            for function, shape in jobs:
                function(shape)
            torch.cuda.empty_cache()
        runner.graphs.reserve(scratch)
        for function, shape in jobs:
            runner.graphs.capture(function, shape)
            advance(1)


def _trial_steps(setup: Setup, sizes: Sizes) -> Iterator[Step]:
    """Short requests on the padding page that take the optional paths around the graphs."""
    count = min(2, sizes.step_tokens)
    sampling = Sampling(repetition_penalty=1.1, logit_bias={0: 1.0}, logprobs=1, prompt_logprobs=1)
    tokens, swaps = array("i", [0] * count).tobytes(), [(0, 0, 0)] if sizes.host_pages else []
    news = [NewRow(0, tokens, count, 0, sampling)] if setup.config.generates else []
    news += [NewRow(0, tokens, count, 0, Sampling(), pool=Pool(0))] if setup.recipe else []
    for new in news:
        yield Step([new], [(0, 0, 0, 0)], rows=[0], counts=[count], samples=[not new.pool], swaps=swaps)
