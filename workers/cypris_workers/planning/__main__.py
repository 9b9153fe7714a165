"""The process that describes every rank for `cypris plan`. It loads nothing."""

import os
import sys

import msgspec

from cypris_proto.launch import PlanLaunch
from cypris_proto.process import Parent, run_child


def main(launch: PlanLaunch, parent: Parent) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a library prints, stdout has only the plan.
    import torch  # It takes seconds; by now the parent is being watched.

    from cypris_workers.planning.forecast import forecast

    torch.set_num_threads(1)  # The tensors are small, and on a busy machine a pool of threads waits for itself.
    parent.report_ready(msgspec.json.encode(forecast(launch)).decode())


if __name__ == "__main__":
    run_child("worker", PlanLaunch, main)
