"""Turns what a task did into its verdict. Nothing here starts a process or opens a file by itself."""
