"""The numbers that a checkpoint's settings may hold, as types for msgspec."""

from typing import Annotated

from msgspec import Meta

Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]  # Of a model's parts, which kernels index in 32 bits.
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]  # A limit or a divisor, which may be far beyond any size.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Factor = Annotated[float, Meta(gt=0)]
Epsilon = Annotated[float, Meta(ge=0)]  # Of a norm.
