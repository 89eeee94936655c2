"""What ``check`` and ``preview`` share across the recipes."""
