"""Image classification on a folder a class."""
