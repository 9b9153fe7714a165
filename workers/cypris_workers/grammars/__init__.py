"""The sampling rank's matchers. They live in a child process for each tokenizer, which starts with its first grammar.

llguidance holds the GIL while it indexes a vocabulary, so on a thread that would stop every step.
"""
