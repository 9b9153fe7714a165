"""What the dialects share that are translations of a chat: Anthropic's Messages and OpenAI's Responses."""
