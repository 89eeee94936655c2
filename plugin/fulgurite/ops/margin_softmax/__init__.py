"""The margin softmax."""
