"""The Hydra groups that this package adds."""
