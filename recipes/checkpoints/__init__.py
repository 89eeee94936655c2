"""The checkpoint's format, and reading what any release or arcface_torch wrote."""
