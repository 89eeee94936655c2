"""Hydra config groups. Other apps reach them with ``hydra.searchpath: [pkg://fulgurite.configs]``."""
