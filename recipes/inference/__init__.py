"""What ``predict``, ``export``, ``Embedder`` and ``Detector`` share across the recipes."""
