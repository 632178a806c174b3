"""The stacked experts of transformers' mixtures, on Tileweft's kernels."""
