"""From an image file to pixels of the size that a model takes."""
