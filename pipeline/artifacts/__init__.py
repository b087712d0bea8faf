"""The run directory: checkpoints, the stage cache and format migrations."""
