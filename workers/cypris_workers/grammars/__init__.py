"""The sampling rank's matchers. They live in a child process, which starts with the first grammar.

llguidance holds the GIL while it indexes a vocabulary, so on a thread that would stop every step.
"""
