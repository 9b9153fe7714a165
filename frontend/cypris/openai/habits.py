"""Allows for clients that send one body to many kinds of server, with every field that any of them takes."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from cypris.bodies.decoding import Json
from cypris.bodies.fields import LONGEST_STOP, MOST_STOPS, Amount, Temperature
from cypris.bodies.switches import fits, without_idle

# Other servers' names: ours, and the values that are taken. They count only where ours is not sent.
_Stops = Annotated[list[Annotated[str, Meta(min_length=1, max_length=LONGEST_STOP)]], Meta(max_length=MOST_STOPS)]
_SPELLINGS: dict[str, tuple[str, Any]] = {
    "max_new_tokens": ("max_tokens", Annotated[int, Meta(ge=1)]),
    "stopping_strings": ("stop", _Stops),
    "sampler_seed": ("seed", int),
    "typical": ("typical_p", Annotated[float, Meta(gt=0, le=1)]),
    "top_n_sigma": ("nsigma", Amount),
    "dynatemp_low": ("dynatemp_min", Temperature),
    "dynatemp_high": ("dynatemp_max", Temperature),
}


def tidy(sent: Json, kind: type[Struct]) -> tuple[Json, set[str]]:
    """The fields to parse, under our names, and the sent ones that are understood."""
    fields, understood = without_idle(sent, kind)
    if fields.get("ban_eos_token") and "ignore_eos" in sent:  # SillyTavern hides this box where it shows the other.
        del fields["ban_eos_token"]
        understood.remove("ban_eos_token")
    if sent.get("tool_choice") == "none":  # Then these may hold anything.
        fields = {name: value for name, value in fields.items() if name not in ("tools", "parallel_tool_calls")}
    for name, (ours, _) in _SPELLINGS.items():
        if name in sent and ours in kind.__struct_fields__ and _stands_in(name, sent):
            fields[ours] = sent[name]
            understood |= {name, "dynamic_temperature"} if name.startswith("dynatemp") else {name}
    return fields, understood


def _stands_in(name: str, sent: Json) -> bool:
    ours, kind = _SPELLINGS[name]
    if name.startswith("dynatemp") and sent.get("dynamic_temperature") is not True:
        return False
    return ours not in sent and fits(sent[name], kind)
