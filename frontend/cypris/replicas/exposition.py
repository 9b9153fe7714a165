"""The metrics of several engines as one page in Prometheus's text format, with the label `engine`."""

from collections import Counter, defaultdict

from cypris.replicas.replica import Replica


def labels_of(replicas: list[Replica]) -> dict[Replica, str]:
    """Engines with one name are told apart by their lives, which all frontends know."""
    count = Counter(replica.name for replica in replicas)
    return {each: each.name if count[each.name] == 1 else f"{each.name}-{each.life}" for each in replicas}


def merge(pages: dict[str, bytes]) -> bytes:
    """The format wants each family described once, and its samples together."""
    heads: defaultdict[bytes, dict[bytes, bytes]] = defaultdict(dict)  # By family, and by HELP or TYPE.
    samples: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for engine, page in pages.items():
        label, family = _label(engine), b""
        for line in filter(None, page.split(b"\n")):
            if line.startswith((b"# HELP ", b"# TYPE ")):
                _, kind, family, *_ = line.split(b" ", 3)
                heads[family].setdefault(kind, line)
            elif not line.startswith(b"#"):
                samples[family].append(_labelled(line, label))
    return b"".join(line + b"\n" for family in samples for line in (*heads[family].values(), *samples[family]))


def _label(engine: str) -> bytes:
    escaped = engine.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'engine="{escaped}"'.encode()


def _labelled(sample: bytes, label: bytes) -> bytes:
    name, brace, rest = sample.partition(b"{")
    if brace:
        return b"%b{%b,%b" % (name, label, rest)
    return sample.replace(b" ", b"{%b} " % label, 1)
