"""Observes which files and sockets a task's processes use, in its slot."""
