"""Opening a model: its files, and each rank's share of its weights."""
