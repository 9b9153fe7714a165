"""What one step sends to the device: its tokens, attention's work lists, and what prompts say besides ids."""
