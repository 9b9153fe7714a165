"""Model families: what each one's config.json means, and how its layers are wired."""
