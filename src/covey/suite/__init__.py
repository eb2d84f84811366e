"""Turns a suite file, arguments or Python calls into a lazy stream of tasks."""
