"""Region proposals: read from other tools' files, or found by selective search."""
