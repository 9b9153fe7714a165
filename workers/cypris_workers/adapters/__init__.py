"""LoRA adapters and soft prompts: reading them, keeping them, and applying them to the rows of a step."""
