"""The process and its files: signals, the console, the output folder and running out of memory."""
