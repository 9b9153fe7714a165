"""`cypris bench`: times any OpenAI-compatible server with fixed, seeded workloads."""
