from pathlib import Path

from safetensors import SafetensorError

from cypris_proto.errors import StartupError
from cypris_proto.launch import CheckpointLaunch
from cypris_proto.process import Parent, run_child
from cypris_workers.random_checkpoint import write_checkpoint


def main(launch: CheckpointLaunch, parent: Parent) -> None:
    try:
        write_checkpoint(launch.shape, Path(launch.folder), launch.weight_format)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot write to {launch.folder}: {error}") from None


if __name__ == "__main__":
    run_child("writer", CheckpointLaunch, main)
