"""MXNet's RecordIO files, read and written without MXNet."""
