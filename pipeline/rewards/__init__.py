"""Reward models, reward functions, judges and pairwise metrics."""
