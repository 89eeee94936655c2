"""The sets that a face model is validated on, and their protocols."""
