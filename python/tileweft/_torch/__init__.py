"""What any operation needs from PyTorch: its stream, its allocator, and a way to become an operator."""
