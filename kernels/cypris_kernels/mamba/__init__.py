"""Mamba's causal convolution and selective scan, for any mix of prompt chunks and single tokens.

Both carry a state from step to step, which lies in the page pool. A run that begins at position 0 starts from zeros,
whatever its pages hold. Tokens that no run names, which are padding, get undefined values and touch no state.
"""
