"""Prints a JSON line for each version of Python here that has CPython's test package."""

import glob
import json
import os
import subprocess
import sys

PROBE = "import platform, test.libregrtest, test.test_bool; print(platform.python_version())"

pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
candidates = [*sorted(glob.glob(f"{pyenv}/versions/*/bin/python3")), sys.executable, "/usr/bin/python3"]
found = {}
for exe in filter(os.path.exists, candidates):
    probe = subprocess.run([exe, "-c", PROBE], capture_output=True, text=True)
    if probe.returncode == 0:
        found.setdefault(probe.stdout.strip(), exe)
for version in sorted(found, key=lambda version: [part.zfill(3) for part in version.split(".")]):
    print(json.dumps({"name": version, "exe": found[version]}))
