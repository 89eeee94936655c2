"""The Lightning callbacks of a run: metrics, progress, checkpoints, and those that the user chose."""
