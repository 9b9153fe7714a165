"""How work gets onto the device without waiting: padded sizes, their CUDA graphs, and copies."""
