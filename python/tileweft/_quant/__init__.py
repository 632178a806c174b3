"""Weights of 4 bits: on the host, in checkpoints, and as a layer."""
