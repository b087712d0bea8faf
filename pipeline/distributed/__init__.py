"""The Accelerator, launcher settings and collectives."""
