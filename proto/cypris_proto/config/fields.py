"""What the groups of options are made of."""

from typing import Annotated

from msgspec import Meta, Struct

MOST_RANKS = 256

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Text = Annotated[str, Meta(min_length=1)]
RankCount = Annotated[int, Meta(ge=1, le=MOST_RANKS)]


def option(
    description: str, *aliases: str, env: tuple[str, ...] = (), env_wins: bool = False, repeats: bool = False
) -> Meta:
    """Describe a field. `env` lists variables besides CYPRIS_<FIELD>; with `env_wins` they beat the flag.

    The flag of a list that `repeats` takes one word each time, so that the model may follow it.
    """
    extra = {"aliases": aliases, "env": env, "env_wins": env_wins, "repeats": repeats}
    return Meta(description=description, extra=extra)


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A group of options. A subclass's docstring is the group's heading in the help."""
