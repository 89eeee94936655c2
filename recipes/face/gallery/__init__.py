"""Enrolled people: their file, the search among them, and the threshold for a name."""
