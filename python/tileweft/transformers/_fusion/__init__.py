"""Recognising stock modules, and running them on fused kernels."""
