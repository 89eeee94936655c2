"""The command line and the training recipes behind it."""
