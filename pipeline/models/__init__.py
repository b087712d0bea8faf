"""Load, adapt, run and save transformers models."""
