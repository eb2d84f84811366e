"""How often `covey compare` and `covey history --metric` are wrong, with simulated samples.

The statistics are covey's own. MATRICES changes the number of trials.
"""

import os
import random
from collections import Counter

from measure import main

from covey.model.statistics import steps_in
from covey.reports.comparison import Rules, Samples, compared_cells

MATRICES = int(os.environ.get("MATRICES", 1000))
CELLS = 100
TURNS = 15


def samples(rng, noise, level=1.0, turns=TURNS):
    return [level * rng.lognormvariate(0, noise) for _ in range(turns)]


def matrix(rng, noise, first_level, threshold=0.02):
    """Returns the outcomes of a matrix in which only the first cell's second side may have another level."""
    levels = [first_level, *[1.0] * (CELLS - 1)]
    sides = {n: (Samples(samples(rng, noise)), Samples(samples(rng, noise, level))) for n, level in enumerate(levels)}
    return [cell.outcome for cell in compared_cells(sides, Rules(threshold))]


def false_alarms(_folder):
    rng = random.Random(1)
    for noise, threshold in ((0.02, 0.02), (0.1, 0.02), (0.02, 0)):
        alarms = sum(bool({"better", "worse"} & {*matrix(rng, noise, 1.0, threshold)}) for _ in range(MATRICES))
        print(f"no change, {noise:.0%} noise, a threshold of {threshold:.0%}: an alarm in {alarms} of {MATRICES}")


def power(_folder):
    rng = random.Random(2)
    for change in (0.05, 0.03):
        outcomes = Counter(matrix(rng, 0.02, 1 + change)[0] for _ in range(MATRICES))
        print(f"one cell is {change:.0%} slower, 2% noise: {dict(outcomes)}")


def steps(_folder):
    rng = random.Random(3)
    series = {
        "no step in 30 runs": lambda: samples(rng, 0.02, turns=30),
        "10% at once, with 5 runs since": lambda: samples(rng, 0.02) + samples(rng, 0.02, 1.1, 5),
        "10% over the last 10 runs": lambda: (
            samples(rng, 0.02) + [samples(rng, 0.02, 1 + n / 100)[0] for n in range(1, 11)]
        ),
    }
    for title, make in series.items():
        print(f"{title}, 2% noise: a step in {sum(bool(steps_in(make())) for _ in range(MATRICES))} of {MATRICES}")


if __name__ == "__main__":
    main(false_alarms, power, steps)
