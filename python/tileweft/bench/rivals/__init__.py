"""Calls the kernels of other projects, wherever they are installed."""
