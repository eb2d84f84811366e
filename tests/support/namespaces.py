"""Starts commands in namespaces of their own, where they may mount, or lack root's rights."""

import os
import shutil
import subprocess

from support import missing


def unshare(*options):
    """Returns the words to put before the command."""
    words = ["unshare", *options]
    if not shutil.which("unshare") or subprocess.run([*words, "true"], capture_output=True).returncode:
        missing("user namespaces")
    return words


def without_privileges():
    return unshare("-U", "--map-user=1000", "--map-group=1000") if os.geteuid() == 0 else []
