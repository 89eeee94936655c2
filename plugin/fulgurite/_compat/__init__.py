"""Every use of another library's private names, one file a library. ``tests/compat`` checks each."""
