"""The detection recipe's commands besides ``train`` and ``eval``."""
