"""The adapters that are served from the start, and the room for others."""

from typing import Annotated

from msgspec import Meta

from cypris_proto.adapters import AdapterKind, AdapterSource
from cypris_proto.config.fields import Options, Positive, Text, option
from cypris_proto.errors import StartupError


class AdapterConfig(Options, frozen=True, kw_only=True):
    """Adapters"""

    enable_lora: Annotated[bool, option("Keep room for LoRA adapters. --lora-modules implies it.")] = False
    lora_modules: Annotated[
        tuple[Text, ...], option("Adapters to serve, each as NAME=PATH. PATH is a PEFT folder or a model id.")
    ] = ()
    max_loras: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        option("Adapters on the device, and so in one step. Default: those of --lora-modules, within 4 to 8."),
    ] = None
    max_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=512)] | None,
        option("The highest rank. Default: that of --lora-modules, and at least 16."),
    ] = None
    lora_extra_vocab_size: Annotated[
        Annotated[int, Meta(ge=0, le=4096)], option("Tokens that an adapter may add or replace.")
    ] = 256
    max_cpu_loras: Annotated[
        Positive, option("Adapters of both kinds that may be loaded at once. All are kept in host memory.")
    ] = 256
    enable_prompt_adapter: Annotated[bool, option("Keep room for soft prompts. --prompt-adapters implies it.")] = False
    prompt_adapters: Annotated[tuple[Text, ...], option("Prompt-tuning adapters to serve, each as NAME=PATH.")] = ()
    max_prompt_adapters: Annotated[Annotated[int, Meta(ge=1, le=256)], option("Soft prompts on the device.")] = 8
    max_prompt_adapter_token: Annotated[
        Annotated[int, Meta(ge=0, le=8192)],
        option("The most virtual tokens. Default, or 0: those of --prompt-adapters, and at least 128."),
    ] = 0

    def __post_init__(self) -> None:
        names = set()
        for flag, entries in (("--lora-modules", self.lora_modules), ("--prompt-adapters", self.prompt_adapters)):
            for entry in entries:
                name, _, path = entry.partition("=")
                if not (name and path):
                    raise StartupError(f"{flag} takes every word that follows as NAME=PATH, and {entry[:200]!r} is not")
                if name in names:
                    raise StartupError(f"{flag}: two adapters are named {name[:200]!r}")
                names.add(name)

    @property
    def lora_slots(self) -> int:
        if not (self.enable_lora or self.lora_modules):
            return 0
        return self.max_loras or min(max(len(self.lora_modules), 4), 8)

    @property
    def soft_prompt_slots(self) -> int:
        return self.max_prompt_adapters if self.enable_prompt_adapter or self.prompt_adapters else 0

    @property
    def has_slots(self) -> bool:
        return bool(self.lora_slots or self.soft_prompt_slots)

    @property
    def extra_tokens(self) -> int:
        """What the sampler's vocabulary has beyond the model's."""
        return self.lora_extra_vocab_size if self.lora_slots else 0

    def named(self) -> list[AdapterSource]:
        """Those that are loaded at the start."""
        given: list[tuple[AdapterKind, tuple[str, ...]]] = [
            ("lora", self.lora_modules),
            ("soft prompt", self.prompt_adapters),
        ]
        return [AdapterSource(kind, *entry.split("=", 1)) for kind, entries in given for entry in entries]
