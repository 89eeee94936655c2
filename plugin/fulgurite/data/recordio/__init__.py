"""Reads MXNet's RecordIO files without MXNet."""
