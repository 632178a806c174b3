"""Worlds of ranks, and the operations across them."""
