"""Seeded damage to valid inputs. FUZZ_SEED gives other inputs, and FUZZ_SCALE so many times more of them."""

import contextlib
import copy
import os
import random
import time
from itertools import pairwise
from resource import RUSAGE_SELF, getrusage

SEED, SCALE = int(os.environ.get("FUZZ_SEED", 0)), int(os.environ.get("FUZZ_SCALE", 1))
MOST_SECONDS = 3.0  # Of this thread's processor time, for one input. It may be the first to need some import.
MOST_KIB = 2**19  # By which one input may raise the process's peak.

NUMBERS = [0, 1, -1, 2, 3, 127, 256, 2**16, 2**31 - 1, 2**31, 2**32, 2**63 - 1, -(2**63), 2**64 - 1]
FRACTIONS = [0.5, -0.5, 1e-45, 1e-320, 1e38, 1e39, -1e39, 1e308]
SIGNS = [*"\"'\\{}[]<>()|*+?.,:;=#&!%/-_ \t\r\n\0\x7f\x85é²٣İ\u2028\ufeff😀", "\\u", "\\ud800", "\\x", "1e999", "NaN"]
TEXTS = ["", " ", "a", "0", "-1", "nan", "\0", "é" * 300, "..", "#", "#/", "(", "*", "{}", "[]", "\n"]
VALUES = [None, True, False, [], {}, [[]], [None], [{}], {"": {}}, *NUMBERS, *FRACTIONS, *TEXTS]
UNUSUAL = [10**30, 10**400, float("inf"), float("nan"), "\ud800"]  # Python's own JSON parser can give these.


def rounds(count):
    """A generator for each round, so that any can be had again by its number."""
    return (random.Random(f"{SEED} {number}") for number in range(count * SCALE))


@contextlib.contextmanager
def survives(given, *refusals):
    """The block takes little time and memory, and raises nothing but those."""
    started, peak = time.thread_time(), getrusage(RUSAGE_SELF).ru_maxrss
    try:
        try:
            yield
        except refusals as refusal:
            assert str(refusal).encode()  # It is to be sent on.
        assert time.thread_time() - started < MOST_SECONDS and getrusage(RUSAGE_SELF).ru_maxrss - peak < MOST_KIB
    except BaseException as error:
        error.add_note(f"The input was {ascii(given)[:3000]}")
        raise


def damaged_text(rng, text, words=()):
    """`words` mean something to its parser."""
    return _damaged(
        rng, text, lambda: rng.choice(words if words and rng.random() < 0.5 else [*SIGNS, *map(str, NUMBERS)])
    )


def damaged_bytes(rng, data):
    """Most changes keep the length, so that what follows is still read."""
    if rng.random() < 0.3:
        return _damaged(rng, data, lambda: rng.randbytes(rng.randint(1, 4)))
    changed = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, width = rng.randrange(len(data)), rng.choice([1, 1, 4, 8])
        number = rng.choice([*NUMBERS, data[at] + 1, data[at] - 1, data[at] ^ 1 << rng.randrange(8)])
        changed[at : at + width] = (number % 256**width).to_bytes(width, "little")
    return bytes(changed)


def damaged_tree(rng, tree, values=VALUES, keys=()):
    """A copy of nested lists and dicts, with members replaced, dropped, added or moved. `keys` are added to dicts."""
    tree = copy.deepcopy(tree)
    for _ in range(rng.randint(1, 3)):
        if not (places := list(_places(tree))):
            break
        (holder, key), (other, other_key) = rng.choices(places, k=2)
        old, new = holder[key], copy.deepcopy(rng.choice(values))
        match rng.randrange(8):
            case 0:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(other[other_key])
            case 2:
                holder[key] = rng.choice([[old], [old, new], {"a": old}])
            case 3 if isinstance(holder, dict):
                holder[rng.choice([*keys, *TEXTS[:3], str(other_key)])] = rng.choice([new, copy.deepcopy(old)])
            case 4 | 5 if isinstance(old, str):
                holder[key] = damaged_text(rng, old)
            case 4 | 5 | 6:
                holder[key] = copy.deepcopy(rng.choice([one for one in values if type(one) is type(old)] or values))
            case _:
                holder[key] = new
    return tree


def cut(rng, whole):
    """Into pieces of any lengths."""
    places = sorted(rng.choices(range(len(whole) + 1), k=rng.choice([1, 3, min(len(whole), 300)])))
    return [whole[start:end] for start, end in pairwise([0, *places, len(whole)])]


def _damaged(rng, whole, draw):
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(whole))
        end = min(len(whole), start + rng.choice([0, 1, 1, 3, 10, 40]))
        part, elsewhere = whole[start:end], whole[rng.randint(0, len(whole)) :][: rng.randint(1, 40)]
        new = rng.choices([draw(), part[:0], elsewhere, part * 2, draw() * rng.choice([40, 1100])], [12, 4, 4, 2, 1])[0]
        whole = whole[:start] + new + whole[end:]
    return whole[: rng.randint(0, len(whole))] if rng.random() < 0.1 else whole


def _places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(min(len(tree), 8)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])
