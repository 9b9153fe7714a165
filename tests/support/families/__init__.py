"""A tiny model of each family: its model_type, and what its config needs besides `write_tiny_model`'s shape."""

from tests.support.families import dense, experts, fallback, hybrid, latent

NATIVE = {
    **dense.CASES,
    **experts.CASES,
    **hybrid.CASES,
    **latent.CASES,
}
CASES = NATIVE | fallback.CASES
