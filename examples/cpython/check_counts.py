"""Compares the cases that covey read in the latest run with the totals that CPython's runner printed."""

import re
import sys
from collections import Counter
from pathlib import Path

import covey

TOTALS = re.compile(r"^Ran (\d+) tests? in \S+\n\n(?:OK|FAILED)(?: \((.*)\))?$", re.MULTILINE)


def printed(result):
    counts = Counter()
    for ran, others in TOTALS.findall(result.stdout.decode(errors="replace")):
        named = {name: int(number) for name, number in re.findall(r"(\w[\w ]*)=(\d+)", others)}
        counts.update(
            ran=int(ran), skipped=named.get("skipped", 0), red=named.get("failures", 0) + named.get("errors", 0)
        )
    return +counts


def read(result):
    counts = result.case_counts()
    red = sum(number for verdict, number in counts.items() if verdict.red)
    return +Counter(ran=sum(counts.values()), skipped=counts.get(covey.Verdict.SKIP, 0), red=red)


run = covey.open_run(state=sys.argv[1] if sys.argv[1:] else Path(__file__).with_name(".covey"))
total, differing, unlisted = Counter(), 0, 0
for result in run.results():
    total += read(result)
    theirs = printed(result)
    if result.axes["py"] == "3.12.1" and theirs["skipped"] > read(result)["skipped"]:
        # This release counts a test that a decorator skips, but has it neither in "Ran" nor in the XML.
        theirs = +Counter({**theirs, "skipped": read(result)["skipped"]})
        unlisted += 1
    if read(result) != theirs:
        differing += 1
        print(f"{result.id}: covey read {dict(read(result))}, CPython printed {dict(printed(result))}")
print(f"{run.tasks - differing} of {run.tasks} tasks agree: {dict(total)}")
if unlisted:
    print(f"in {unlisted} of them, skips were not compared: Python 3.12.1 leaves some out of its XML")
sys.exit(differing > 0)
