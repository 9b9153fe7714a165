"""From hidden states to tokens and their scores, on the last stage."""
