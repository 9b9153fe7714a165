"""Finds the rows of a step that hold the same leading pages, so that attention can read those once."""

import numpy as np

from cypris_kernels.attention.work import Ints, Prefix

SHORTEST_PREFIX = 256  # Positions; a multiple of every page size.


def shared_prefixes(page_table: Ints, page_size: int, rows: Ints, lengths: Ints, alignment: int) -> list[Prefix]:
    """`lengths` include the step's own token, whose page is never part of a prefix.

    The core shares a page only between requests that agree on all tokens up to its end. So rows with one
    page in common have the same KV up to there, and any one of their tables serves for all.
    """
    probe = SHORTEST_PREFIX // page_size - 1
    candidates = np.flatnonzero(lengths > SHORTEST_PREFIX)
    if len(candidates) < 2:
        return []
    probed = page_table[rows[candidates], probe]
    ordered, prefixes = np.sort(probed), []
    for page in dict.fromkeys(ordered[1:][ordered[1:] == ordered[:-1]].tolist()):  # Those that several rows have.
        members = candidates[probed == page]
        tables = page_table[rows[members], : (lengths[members].min() - 1) // page_size]
        common = int(np.flatnonzero((tables == tables[0]).all(axis=0))[-1]) + 1
        prefixes.append(Prefix(members, common * page_size // alignment * alignment))
    return prefixes
