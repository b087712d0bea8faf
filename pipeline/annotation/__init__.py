"""Preference collection: the task queue and its web page, active learning, RLAIF, rounds, import and export."""
