"""Reads the shell scripts of a suite: how placeholders are quoted, and where a failure could go unseen."""
