"""Starts covey's own code in a new process."""

import os
import sys


def python_command(code: str, *arguments: str) -> list[str]:
    """The code finds the modules that this process does, and none of the current folder's. It has `sys`."""
    prologue = f"import sys; sys.path[:] = sys.argv[{len(arguments) + 1}:]; "
    return [sys.executable, "-X", "utf8", "-P", "-c", prologue + code, *arguments, *map(os.path.abspath, sys.path)]
