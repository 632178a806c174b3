"""The command line of a benchmark that needs a GPU."""

from argparse import ArgumentParser, Namespace

import torch


def parse_for_gpu(parser: ArgumentParser) -> Namespace:
    """Exits as for bad usage if there is no GPU, though `--help` still works."""
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    return options
