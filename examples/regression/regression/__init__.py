"""Predict the last column of a table of numbers from the others."""
