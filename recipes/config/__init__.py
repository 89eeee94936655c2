"""From overrides, config groups and a checkpoint to one job's checked settings."""
