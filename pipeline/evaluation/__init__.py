"""Comparison of models on test prompts."""
