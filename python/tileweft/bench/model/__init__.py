"""`python -m tileweft.bench model`: a whole model through `generate` or `generate_batch`, beside stock transformers."""
