"""A worker's process."""

from cypris_proto.launch import WorkerLaunch
from cypris_proto.process import Parent, run_child


def main(launch: WorkerLaunch, parent: Parent) -> None:
    parent.die_together()
    from cypris_workers.worker import serve  # torch takes seconds to import; by now the parent is being watched.

    serve(launch, parent)


if __name__ == "__main__":
    run_child("worker", WorkerLaunch, main)
