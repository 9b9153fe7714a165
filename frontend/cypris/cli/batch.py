"""`cypris run-batch`."""

import argparse
from functools import partial

from cypris.cli.engine_options import ENGINE_GROUPS, read_engine_options, read_lone_restarts
from cypris.cli.flags import read_group
from cypris.cli.parsing import parse
from cypris_proto.config import BatchConfig, LogConfig, ReplicaConfig
from cypris_proto.logs import configure_logging


def run_batch(parser: argparse.ArgumentParser, words: list[str]) -> int:
    arguments = parse(parser, words, [BatchConfig, *ENGINE_GROUPS, ReplicaConfig, LogConfig])
    options, logging = read_group(arguments, BatchConfig), read_group(arguments, LogConfig)
    configure_logging("cypris", logging)
    arguments.disable_log_stats = arguments.disable_log_stats or "true"  # The progress bar has the figures.
    model, engine, parallel = read_engine_options(arguments)
    from cypris.offline.batch import run
    from cypris.offline.engine import LocalEngine

    start = partial(
        LocalEngine, logging, model, engine, parallel, options.allowed_media_domains, read_lone_restarts(arguments)
    )
    return run.run_batch(options, model, start, loud=logging.is_loud, adapters=engine.adapters)
