"""How much room a rank keeps for each adapter, where the options leave it open."""

from msgspec.structs import replace

from cypris_proto.config import AdapterConfig, ModelConfig
from cypris_proto.errors import StartupError
from cypris_workers.adapters.files import read_config, repository_of
from cypris_workers.adapters.settings import LoraSettings, check_rank, check_virtual_tokens, read_settings

RANKS, VIRTUAL_TOKENS = (16, 512), (128, 8192)  # The least and the most that room is made for.


def settle_limits(options: AdapterConfig, model: ModelConfig) -> AdapterConfig:
    """Fills in the limits that default to what the named adapters need, and checks given ones, by configs alone."""
    if not options.has_slots:
        return options
    rank, tokens = RANKS[0], VIRTUAL_TOKENS[0]
    for source in options.named():
        try:
            settings = read_settings(read_config(repository_of(source, model)), source.kind)
            if isinstance(settings, LoraSettings):
                check_rank(settings.lowest_rank, options.max_lora_rank)  # Only tensors tell of a higher one.
                rank = max(rank, settings.highest_rank)
            else:
                check_virtual_tokens(settings.num_virtual_tokens, options.max_prompt_adapter_token)
                tokens = max(tokens, settings.num_virtual_tokens)
        except (StartupError, OSError) as error:
            raise StartupError(f"cannot load the adapter {source.name!r}: {error}") from None
    return replace(
        options,
        max_lora_rank=options.max_lora_rank or min(rank, RANKS[1]),
        max_prompt_adapter_token=options.max_prompt_adapter_token or min(tokens, VIRTUAL_TOKENS[1]),
    )
