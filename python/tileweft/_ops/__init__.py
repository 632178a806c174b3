"""The operations on one rank. Each family has its public functions, and beside them its PyTorch operators."""
