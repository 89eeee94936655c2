"""Face recognition: train on identities, verify on pairs."""
