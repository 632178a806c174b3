"""transformers' continuous batching (`generate_batch`), with its scheduler and cache, on our paged attention."""
