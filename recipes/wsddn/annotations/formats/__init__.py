"""A reader for each annotation format, and ``discovery``, which picks the one that a path needs."""
