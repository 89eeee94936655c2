"""Training in several processes: starting them, connecting them and keeping them in step."""
