"""Reward model math on tensors: head, loss, normalization and metrics. Imports nothing from `pipeline`."""
