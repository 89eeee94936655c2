"""What ``predict``, ``export`` and ``Embedder`` share across the recipes."""
