"""Runs and results in SQLite, and files by hash."""
