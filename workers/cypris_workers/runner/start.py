"""From a described model to a runner that only needs its warm-up."""

from concurrent.futures import ThreadPoolExecutor

from cypris_proto.description import Sizes
from cypris_workers.loading.rank import RankLoader
from cypris_workers.runner.runner import Runner


def load_runner(loader: RankLoader, sizes: Sizes) -> Runner:
    """Exchanges nothing with other ranks, so each takes as long as its disk and its compiler need."""
    runner = Runner(loader.allocate(), loader.setup, sizes, loader.bank, loader.drafter, loader.tower)
    with ThreadPoolExecutor(2) as background:  # They wait on the disk and the bus, and compiling on one core.
        jobs = [background.submit(job) for job in (loader.fill, runner.allocate_swap_space)]
        runner.compile_kernels()
        for job in jobs:
            job.result()
    loader.finish()
    return runner
