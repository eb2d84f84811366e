"""Numbers from tasks, and where the time went."""

import itertools
import json
import sys

import pytest

import covey

PYTHON = json.dumps(sys.executable)
PHASES = """
import covey, time
for _ in range(2):
    with covey.phase("compile"):
        with covey.phase("parse all"):
            time.sleep(0.05)
covey.metric("size", 7)
"""


def test_metrics_come_from_regexes_the_file_and_the_api(project):
    project.write("job.py", PHASES)
    task = project.task(rf"""
        run = '''
        echo loss=9; echo loss=1e-3 done; echo acc: 0.5 >&2;
        printf 'steps 1\r\n\nsteps 2\n' >>{{metrics}}
        {PYTHON} job.py'''
        metrics = {{ loss = 'loss=(\S+)', acc = 'acc: (\S+)', size = true }}
    """).only
    metrics = task["metrics"]
    assert metrics.pop("phase.compile") >= metrics.pop("phase.parse_all") >= 0.1
    assert (task["verdict"], metrics) == ("pass", {"loss": 0.001, "acc": 0.5, "steps": 2, "size": 7})


def test_metric_and_phase_do_nothing_outside_covey(project, monkeypatch):
    monkeypatch.delenv("COVEY_METRICS", raising=False)
    with pytest.raises(KeyError), covey.phase("a"):
        covey.metric("b", 1)
        raise KeyError
    assert not list(project.folder.iterdir())


def test_one_tasks_numbers_never_reach_the_next(project):
    outcome = project.run("-j1", "-a", "n=1,2", "--", "test {n} = 2 || echo a 1 >$COVEY_METRICS")
    assert [task["metrics"] for task in outcome.tasks] == [{"a": 1}, {}]


@pytest.mark.parametrize(
    ("script", "verdict", "reason"),
    [
        ("true", "fail", "did not report the metric loss"),
        ("echo loss=1; echo loss=nan", "fail", "the metric loss is NaN"),
        ("echo loss=high", "error", "the metric loss is 'high', which is no number"),
        ("echo loss=1; echo a=1 >{metrics}", "error", "line 1 of {metrics} is not `name value`: a=1"),
        (
            "echo loss=1; echo phase.a inf >{metrics}",
            "error",
            "line 1 of {metrics} gives a phase no possible length: phase.a inf",
        ),
        ("exit 3", "fail", "exit status 3"),
        ("seq 1000000 >&2; echo loss=1 >&2; seq 1000000 >&2", "pass", ""),
    ],
)
def test_a_declared_metric_must_be_a_number(project, script, verdict, reason):
    task = project.task(f"run = '{script}'\nmetrics.loss = 'loss=(\\S+)'").only
    assert (task["verdict"], task["reason"]) == (verdict, reason)


@pytest.fixture
def losses(project):
    project.suite("""
        axes = { lr = [1, 2], batch = [10, 20], seed = [0, 4] }
        tasks.t.run = "echo loss $(({lr} * {batch} + {seed})) >{metrics}; test {lr}{batch}{seed} != 1100"
    """).run()


def test_the_table_names_the_best_green_task(project, losses):
    assert project.covey("report", "--metric", "loss", "--top", "2").out == (
        "batch  lr  seed  loss\n"
        "10     1   4       14\n"
        "20     1   0       20\n"
        "Left out as not passed or not finite: 1\n"
        "Best (lowest): t[batch=10,lr=1,seed=4] with loss 14\n"
    )


def test_maximize_makes_the_highest_value_the_best(losses):
    assert covey.metric_table(covey.open_run(), "loss", maximize=True).best.id == "t[batch=20,lr=2,seed=4]"


def test_a_misspelt_metric_or_axis_gets_a_suggestion(project, losses):
    assert "did you mean 'loss'" in project.refusal("report", "--metric", "los")
    assert "did you mean 'batch'" in project.refusal("report", "--metric", "loss", "--by", "bach")


def test_the_table_shows_what_it_ranks_by_and_ranks_no_known_failure(project):
    project.suite("""
        axes.n = [12345679, 12345678, 0.12345678, 0.12345679, 0]
        tasks.t = { run = "echo size {n} >{metrics}; test {n} != 0", rules = [{ when.n = 0, xfail = "crash" }] }
    """).run()
    rows = [line.split() for line in project.covey("report", "--metric", "size", "--top", "9").out.splitlines()]
    assert rows[1:5] == [[n, n] for n in ("0.12345678", "0.12345679", "12345678", "12345679")]
    assert len(rows) == 7


@pytest.fixture
def phases(project):
    project.write("job.py", PHASES)
    project.suite(
        f"axes.n = [1, 2, 3]\ntasks.t = {{ run = [{PYTHON}, 'job.py'], over = 'n' }}\ntasks.nap.run = 'sleep 2'"
    )
    project.run("-j2", "--trace", "trace.json")


@pytest.mark.slow
def test_timing_adds_up_tasks_axes_and_phases(project, phases):
    timing = covey.timing(covey.open_run())
    assert timing.by_task["t"].seconds > timing.by_task["t"].phases["compile"] >= 0.3
    assert timing.by_axis["n"]["2"].tasks == 1
    assert timing.slowest[0][0] == "nap"
    assert timing.fullness == pytest.approx(sum(seconds for _, seconds in timing.slowest) / timing.seconds / 2)
    out = project.covey("report", "--timing").out
    assert out.split()[:5] == ["tasks", "total", "mean", "parse_all", "compile"]
    assert "% full" in out


@pytest.mark.slow
def test_the_trace_has_nested_spans_in_a_lane_for_each_slot(project, phases):
    events = json.loads((project / "trace.json").read_text())["traceEvents"]
    assert {e["args"]["name"] for e in events if e["ph"] == "M"} == {"slot 0", "slot 1", "covey run 1"}
    spans = [(e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X"]
    assert len(spans) == 4 + 3 * 4
    for (lane, start, end), (other_lane, other_start, other_end) in itertools.permutations(spans, 2):
        assert lane != other_lane or not start < other_start < end < other_end


def test_top_keeps_the_best_rows_in_order(project):
    project.suite("axes.n = [2, 9, 1, 5]\ntasks.t.run = 'echo loss {n} >{metrics}'").run()
    rows = project.covey("report", "--metric", "loss", "--top", "2", "--maximize").out.splitlines()[1:-1]
    assert [row.split()[0] for row in rows] == ["9", "5"]


def test_a_metric_overwrites_nothing_in_the_trace(project):
    project.run("--trace", "trace", "--", "echo verdict 1 >{metrics}")
    facts = json.loads((project / "trace").read_text())["traceEvents"][0]["args"]
    assert (facts["verdict"], facts["metric verdict"]) == ("pass", 1)
