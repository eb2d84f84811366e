"""How long `covey history` and `covey flaky` take on 1,000 runs of 10,000 tasks, against covey's start-up.

The runs are merged from made-up --json files, which takes the way into the history that any run takes. RUNS changes
their number.
"""

import json
import os
import random
import time

from measure import COVEY, in_turns, main, measure, print_ratios

import covey

RUNS = int(os.environ.get("RUNS", 1000))
TASKS = 10_000


def write_run(path, rng, number):
    """Three runs share a commit. Each commit adds a task; 1% are flaky, and another 1% are broken for a while."""
    commit = f"{number // 3:040x}"[::-1]
    with open(path, "w") as file:
        for task in range(number // 3, number // 3 + TASKS):
            fails = rng.random() < 0.1 if task % 100 == 0 else (task + number // 30) % 100 == 1
            row = {"id": f"exec[cc={'gcc' if task % 2 else 'clang'},prog=tests/some_program_{task}.c]", "attempts": 1}
            row |= {"verdict": "fail" if fails else "pass", "reason": "exit status 1" * fails}
            row |= {"seconds": rng.lognormvariate(-1, 1), "commit": commit, "code": commit}
            file.write(json.dumps(row) + "\n")


def questions(folder):
    rng = random.Random(1)
    for number in range(RUNS):
        write_run(folder / "run.jsonl", rng, number)
        covey.merge(folder / "run.jsonl", state=folder / ".covey")
    covey.clean(keep=1, state=folder / ".covey")
    found = covey.flaky(state=folder / ".covey")
    size = os.path.getsize(folder / ".covey/store.sqlite")
    print(f"{found.runs:,} runs in {size / 1e6:.0f} MB, with {len(found.rows)} flaky tasks")
    time.sleep(1)
    contenders = {
        "covey --version": lambda: measure([COVEY, "--version"], folder),
        "history": lambda: measure([COVEY, "history", "exec[cc=clang,prog=tests/some_program_5000.c]"], folder),
        "history of a pattern": lambda: measure([COVEY, "history", "*_5000.c]"], folder),
        "flaky": lambda: measure([COVEY, "flaky"], folder),
    }
    print_ratios(in_turns(contenders, 9), "covey --version")


if __name__ == "__main__":
    main(questions)
