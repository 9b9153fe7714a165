"""`cypris probe`."""

import argparse

from cypris.cli.flags import read_group
from cypris.cli.parsing import parse
from cypris_proto.config import LinkConfig, ProbeConfig


def probe(parser: argparse.ArgumentParser, words: list[str]) -> int:
    arguments = parse(parser, words, [ProbeConfig, LinkConfig])
    options, link = read_group(arguments, ProbeConfig), read_group(arguments, LinkConfig)
    from cypris.supervisor.addresses import from_this_machine, named_endpoints
    from cypris.supervisor.probing import examine

    endpoints = list(map(from_this_machine, named_endpoints(link, options.data_parallel_size)))
    findings = examine(endpoints, ready=options.ready, seconds=options.probe_timeout)
    print("; ".join(f"{each.address} {found.words}" for each, found in zip(endpoints, findings, strict=True)))
    return 0 if all(found.passes for found in findings) else 1
