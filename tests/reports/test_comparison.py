"""`covey compare`, its statistics, and the steps of `covey history --metric`."""

import random

import pytest
from support import require_modules

import covey
from covey.model import statistics
from covey.reports.comparison import Rules, Samples, compared_cells

SUITE = (
    """
    axes = { opt = ["a", "b"], k = ["faster", "slower", "same", "slightly"] }
    [tasks.t]
    run = """
    + '"""'
    + """
        case {opt}{k} in bfaster) ms=500;; bslower) ms=${SLOWER:-1100};; bslightly) ms=1015;; *) ms=1000;; esac
        echo ms $((ms + {repeat})) >>{metrics}
        test {opt}{k}{repeat} != "$FAILS"
    """
    + '"""'
)


def outcomes(comparison):
    return {cell.id.removeprefix("t[k=")[:-1]: cell.outcome for cell in comparison.cells}


def noisy(rng, turns, level=1.0):
    return [level * rng.gauss(1, 0.02) for _ in range(turns)]


@pytest.mark.slow
def test_the_rank_test_and_its_interval_agree_with_scipy():
    require_modules("scipy")
    from scipy import stats

    rng = random.Random(1)
    for _ in range(60):
        one, other = noisy(rng, rng.randint(1, 25)), noisy(rng, rng.randint(1, 25), rng.choice([1, 1.02]))
        assert statistics.rank_test(one, other) == pytest.approx(stats.mannwhitneyu(one, other, method="exact").pvalue)
        if ends := statistics.ratio_interval(one, other):  # it has just the ratios that the test does not reject
            for end, outward in zip(ends, (1 - 1e-9, 1 + 1e-9), strict=True):
                beyond, within = ([value * end * factor for value in one] for factor in (outward, 1 / outward))
                p_values = [stats.mannwhitneyu(each, other, method="exact").pvalue for each in (beyond, within)]
                assert p_values[0] <= 0.05 < p_values[1]
    for _ in range(20):
        one, other = ([rng.randint(0, 3) for _ in range(rng.randint(2, 7))] for _ in range(2))
        theirs = stats.mannwhitneyu(one, other, method=stats.PermutationMethod(n_resamples=10**6)).pvalue
        assert statistics.rank_test(one, other) == pytest.approx(theirs)
        one, other = ([rng.randint(0, 9) for _ in range(rng.randint(40, 90))] for _ in range(2))
        assert statistics.rank_test(one, other) == pytest.approx(stats.mannwhitneyu(one, other).pvalue)


def test_holms_correction():
    assert statistics.holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
    assert [statistics.turns_needed(cells) for cells in (1, 100)] == [4, 8]


def test_a_change_is_found_among_many_cells_without_false_alarms():
    rng = random.Random(2)
    sides = {str(n): (Samples(noisy(rng, 15)), Samples(noisy(rng, 15, 1.05 if n == 7 else 1))) for n in range(100)}
    cells = compared_cells(sides, Rules(0.02))
    assert {cell.id: cell.outcome for cell in cells if cell.outcome in ("better", "worse")} == {"7": "worse"}
    assert sum(cell.outcome == "same" for cell in cells) > 90


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        ([0] * 5, [1] * 5, "worse"),
        ([0] * 5, [0] * 5, "same"),
        ([-10, -11, -12, -13], [-20, -21, -22, -23], "better"),
        ([1, 2, 3], [10, 20, 30], "too few samples"),
        ([1, 5, 9, 20, 40], [2, 6, 9, 25, 50], "too few samples"),
    ],
)
def test_odd_samples(before, after, outcome):
    assert compared_cells({"t": (Samples(before), Samples(after))}, Rules(0.02))[0].outcome == outcome


def test_two_values_of_an_axis_are_compared_cell_by_cell(project):
    project.suite(SUITE).run("--repeat", "6")
    found = covey.compare("opt=a", "opt=b", metric="ms")
    assert outcomes(found) == {"faster": "better", "slower": "worse", "same": "same", "slightly": "same"}
    assert (found.cells[0].before, found.cells[0].after) == (1003.5, 503.5)
    assert found.geometric_mean == pytest.approx((503.5 * 1103.5 * 1018.5 / 1003.5**3) ** 0.25)
    assert outcomes(covey.compare("opt=a", "opt=b", metric="ms", threshold=0.01, maximize=True))["slightly"] == "better"
    outcome = project.covey("compare", "opt=a", "opt=b", "--metric", "ms")
    assert outcome.status == 1
    assert outcome.out.endswith("From opt=a to opt=b: 1 worse, 1 better, 2 same; geometric mean of the ratios 0.865\n")
    assert project.covey("compare", "opt=a", "opt=b", "--metric", "ms", "--threshold", "15%").status == 0
    assert len(covey.compare("opt=a", "opt=b", metric="cpu_seconds", over="k").cells) == 1
    assert "did you mean 'ms'" in project.refusal("compare", "opt=a", "opt=b", "--metric", "mss").replace("`", "'")
    assert "a percentage such as 2%" in project.refusal("compare", "--threshold", "5")


def test_one_sample_decides_only_if_it_is_said_to_be_exact(project):
    project.suite(SUITE).run()
    outcome = project.covey("compare", "opt=a", "opt=b", "--metric", "ms")
    assert "Nothing is known of 4 cells; it takes --repeat 6 at least" in outcome.out
    assert outcomes(covey.compare("opt=a", "opt=b", metric="ms", exact=True))["slower"] == "worse"


def test_runs_and_files_are_compared_and_a_failure_is_never_a_speed_up(project, monkeypatch):
    project.suite(SUITE).run("--repeat", "6", "-s", "opt=b")
    project.report.rename("old.jsonl")
    monkeypatch.setenv("SLOWER", "2000")
    monkeypatch.setenv("FAILS", "bsame2")
    project.run("--repeat", "6", "-s", "opt=b")
    for sides in ((), (1, 2), ("old.jsonl", project.report)):
        found = covey.compare(*sides, metric="ms")
        assert [cell.outcome for cell in found.cells] == ["same", "worse", "failed", "same"]


def test_no_failing_task_is_left_out_in_silence(project):
    tasks = '[tasks]\nt.run = "echo size 1 >{metrics}"\nbroken.run = "false"\n'
    project.suite(tasks).run()
    project.suite(tasks + 'added.run = "false"').run()
    found = covey.compare(1, 2, metric="size", exact=True)
    assert {cell.id: cell.outcome for cell in found.cells} == {"t": "same", "added": "failed"}
    assert found.warnings == ["there is nothing to compare for broken, which failed on both sides"]
    assert project.covey("compare", "1", "2", "--metric", "size", "--exact").status == 1


@pytest.mark.slow
def test_the_sides_of_a_cell_alternate_on_one_worker(project, cluster):
    cluster.workers("a", "b")
    project.suite("axes = { opt = ['x', 'y'], k.range = [1, 10] }\ntasks.t.run = 'sleep 0.01; true {opt} {k}'")
    tasks = sorted(project.run("--repeat", "4").tasks, key=lambda task: task["started"])
    assert {task["worker"] for task in tasks} == {"a", "b"}
    for k in range(1, 11):
        own = [task for task in tasks if task["axes"]["k"] == str(k)]
        assert len({task["worker"] for task in own}) == 1
        assert [task["axes"]["repeat"] for task in own] == list("11223344")
    assert covey.compare("opt=x", "opt=y").warnings == []


def test_steps_are_found_where_they_are_and_noise_has_next_to_none():
    rng = random.Random(3)
    assert sum(bool(statistics.steps_in(noisy(rng, rng.randint(3, 60)))) for _ in range(500)) <= 10
    assert statistics.steps_in([*noisy(rng, 10), *noisy(rng, 10, 1.2), *noisy(rng, 10)]) == [10, 20]
    assert statistics.steps_in([*noisy(rng, 10), 5, *noisy(rng, 10)]) == []
    assert statistics.steps_in([7, 7, 7, 8]) == [3]
    assert statistics.steps_in([100, 100, 130, 130, 100, 150]) == [2, 4, 5]
    assert statistics.steps_in([10, 10, 11, 10, 10, 10, 11, 11, 10]) == []
    assert statistics.steps_in([*noisy(rng, 8), *(1.01**n * rng.gauss(1, 0.01) for n in range(11))])


def test_history_marks_a_metrics_step(project):
    for ms in (100, 101, 99, 100, 120, 121, 119):
        project.run("--", f"echo ms {ms} >>{{metrics}}")
    (step,) = covey.history("cmd").steps("ms")
    assert (step.last_before.run, step.first_after.run, step.before, step.after) == (4, 5, 100, 120)
    lines = project.covey("history", "cmd", "--metric", "ms").out.splitlines()
    assert [line.split()[0] for line in lines if line.endswith("<- ms +20.0%")] == ["5"]
    assert lines[-2].startswith("ms went from 100 to 120 (+20.0%) between run 4 ")
