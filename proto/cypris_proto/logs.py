"""How every process writes its log."""

import logging

from cypris_proto.config import LogConfig


def configure_logging(name: str, config: LogConfig) -> None:
    """Our own loggers speak at its level; libraries only warn."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)-7s {name:<8} %(message)s", datefmt="%H:%M:%S")
    for package in ("__main__", "cypris", "cypris_engine", "cypris_workers", "cypris_proto"):
        logging.getLogger(package).setLevel(config.logging_level.upper())
