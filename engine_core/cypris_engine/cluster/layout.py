"""How many ranks each node gets."""


def lay_out(free: dict[str, int], ranks: int, width: int) -> dict[str, int] | None:
    """In the order of the ranks, or None if they do not fit. Among equal nodes, the earlier is taken.

    A stage's ranks exchange tensors in every layer, and stages once a step. So a stage is split only if it must be.
    """
    for node, room in free.items():
        if room >= ranks:
            return {node: ranks}
    for unit in (width, 1):
        counts, left = {}, ranks
        for node in sorted(free, key=lambda node: -(free[node] // unit)):
            if count := min(left, free[node] // unit * unit):
                counts[node], left = count, left - count
        if not left:
            return counts
    return None
