"""The augmentation of images, and of their points, boxes and masks."""
