"""Times commands side by side, so that each ratio comes from one stretch of the machine's life."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from covey.system.host import native

BIN = Path(sys.executable).parent
COVEY = str(BIN / "covey")
CORES = native.usable_cpus()
TRUE = "/bin/true" if os.path.exists("/bin/true") else "/usr/bin/true"


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float = 0.0
    peak_bytes: int | None = None


def measure(command, folder, stdin=os.devnull):
    with open(Path(folder, stdin)) as source:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdin=source, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{command} ended with {process.returncode}")
    return Usage(seconds, usage.ru_utime + usage.ru_stime)


def measure_with_peak(command, folder):
    """Through GNU time, since a process inherits the peak of the one that starts it."""
    with tempfile.NamedTemporaryFile("r") as kibibytes:
        usage = measure(["time", "--format=%M", f"--output={kibibytes.name}", *command], folder)
        return usage._replace(peak_bytes=int(kibibytes.read()) * 1024)


def in_turns(contenders, rounds):
    """Seconds for each contender and round. Each round starts with a different one."""
    times = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            times[name].append(contenders[name]().seconds)
    return times


def print_ratios(times, peer):
    for name, seconds in times.items():
        ratios = [own / theirs for own, theirs in zip(seconds, times[peer], strict=True)]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})" if name != peer else ""
        print(f"  {name:<24}{statistics.median(seconds):9.3f} s {statistics.median(ratios):6.2f} × {peer} {spread}")


def xargs(folder, count, slots=CORES):
    """A function that runs `true` so many times."""
    Path(folder, f"{count}.txt").write_text("".join(f"{n}\n" for n in range(count)))
    return lambda: measure(["xargs", f"-P{slots}", "-n1", TRUE], folder, f"{count}.txt")


def main(*parts):
    """Runs the parts named on the command line, or all, each in a new folder."""
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))
