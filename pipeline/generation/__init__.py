"""Sampling with continuous batching and a KV cache, and text metrics."""
