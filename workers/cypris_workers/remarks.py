"""The log of what is found out about a model while it is opened. Every rank finds the same, so only one reports it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

remarks = logging.getLogger(__name__)


@contextmanager
def remarks_from_first_rank(rank: int) -> Iterator[None]:
    remarks.disabled = rank > 0
    try:
        yield
    finally:
        remarks.disabled = False
