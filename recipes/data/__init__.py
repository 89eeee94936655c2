"""Reading and batching of images, shared by the recipes."""
