"""The KoboldAI API, with KoboldCpp's extensions."""
