"""The decoding loop of `generate`."""
