"""Metrics in tables, in CSV files and in {gather.NAME}."""

import csv
import json

import pytest
from support import require_modules

import covey

SWEEP = (
    """
    [axes]
    cfg = [{ name = "lucky", kernel = "rbf" }, { name = "steady", kernel = "rbf" }, { name = "bad", kernel = "=1+1" }]
    seed = [1, 2, 3]
    [tasks.train]
    run = """
    + '"""'
    + """
        case {cfg}{seed} in lucky1) loss=1;; steady*) loss=$(({seed} * {seed} + 1));; *) test -e mended; loss=50;; esac
        echo loss $loss >>{metrics}; echo steps {seed}0 >>{metrics}; echo {cfg}{seed} >{out}/model
    """
    + '"""\n'
)


def test_the_best_is_a_row_in_which_nothing_has_failed(project):
    project.suite(SWEEP).run()
    table = covey.metric_table(covey.open_run(), "loss", by="cfg")
    assert [(row.axes["cfg"], row.tasks, row.failed) for row in table.rows + table.failed_rows] == [
        ("lucky", 1, 2),
        ("steady", 3, 0),
        ("bad", 0, 3),
    ]
    assert (table.best_row.median, table.best_row.deviation) == (5, pytest.approx(4.0415, abs=1e-4))
    assert table.best.id == "train[cfg=steady,seed=1]"
    assert project.covey("report", "--metric", "loss", "--metric", "steps", "--by", "cfg").out.splitlines() == [
        "cfg     mean loss  median    sd  mean steps  median  sd  passed  failed",
        "lucky           1       1     -          10      10   -       1       2",
        "steady    5.66667       5  4.04          20      20  10       3       0",
        "bad             -       -     -           -       -   -       0       3",
        "Not taken for the best loss, since tasks have failed there: 1 row",
        "Best (lowest): cfg=steady with mean loss 5.66667 over 3 tasks",
        "Not taken for the best steps, since tasks have failed there: 1 row",
        "Best (lowest): cfg=steady with mean steps 20 over 3 tasks",
    ]


def test_tasks_of_two_names_share_no_row_and_one_without_the_metric_counts(project):
    project.suite("""
        axes = { cc = ["a"], seed = [1, 2] }
        tasks.build.run = "true {cc}; echo ms 1000 >>{metrics}"
        tasks.exec.run = "true {cc}; test {seed} = 2 || echo ms 2 >>{metrics}"
    """).run()
    rows = covey.metric_table(covey.open_run(), "ms", by="cc").rows
    assert [(row.task, row.mean, row.failed) for row in rows] == [("build", 1000, 0), ("exec", 2, 1)]
    assert project.covey("report", "--metric", "ms").out.split()[:3] == ["task", "cc", "seed"]


def test_a_series_keeps_its_extremes(project):
    project.task("""run = "seq 2000 | sed 's/^777$/nan/; s/^1002$/1e6/; s/^1004$/-1/; s/^/x /' >>{metrics}" """)
    points = dict(covey.open_run().result("t").series()["x"])
    assert (points[1002], points[1004], str(points[777])) == (1e6, -1, "nan")


def test_rows_by_a_field_outlast_a_merge(project):
    project.suite(SWEEP).run()
    for run in (covey.open_run(), covey.merge(project.report)):
        (row,) = covey.metric_table(run, "loss", by="cfg.kernel").rows
        assert (row.axes, row.tasks, row.failed) == ({"cfg.kernel": "rbf"}, 4, 2)


def test_the_csv_file_keeps_text_from_being_a_formula_and_columns_apart(project):
    project.suite("""
        axes = { verdict = ["@x", "-0.5"], cfg = [{ name = "a,\\"b", flags = ["-O2", "-g"] }] }
        tasks.t.run = "true {verdict} {cfg}; echo cfg 1e-7 >>{metrics}; echo =x 2 >>{metrics}"
    """).run("--csv", "out.csv")
    with open("out.csv", newline="") as file:
        rows = list(csv.reader(file))
    assert rows[0][:8] == ["id", "task", "verdict", "cfg", "cfg.flags", "axis.verdict", "metric.cfg", "'=x"]
    assert [row[2:8] for row in rows[1:]] == [
        ["pass", 'a,"b', "'-O2 -g", each, "1e-07", "2"] for each in ("'@x", "-0.5")
    ]


@pytest.mark.slow
def test_pandas_reads_the_csv_file_with_its_types(project):
    require_modules("pandas")
    import pandas as pd

    project.suite(SWEEP).run("--csv", "out.csv")
    table = pd.read_csv("out.csv")
    assert table.groupby("cfg.kernel").loss.count().to_dict() == {"'=1+1": 0, "rbf": 4}
    assert [table[name].dtype.kind for name in ("seed", "loss", "seconds", "cached")] == list("iffb")


def test_a_gathering_task_gets_every_result_and_the_files_of_those_that_passed(project):
    project.suite(
        SWEEP
        + """
    [tasks.all]
    run = "cd {gather.train}; cat */model; cp results.* {out}"
    [tasks.each]
    run = "cat {gather.train}/*/model"
    over = "cfg"
    [tasks.strict]
    run = "ls {gather.train}"
    needs = "train"
    """
    )
    outcome = project.run()
    assert (outcome.verdicts["each[cfg=bad]"], outcome.verdicts["strict"]) == ("blocked", "blocked")
    assert "{gather.train} lacks 5 of 9 tasks, which did not pass" in outcome.out
    assert project.stdout("each[cfg=lucky]") == b"lucky1\n"
    result = covey.open_run().result("all")
    assert result.stdout.split() == [b"lucky1", b"steady1", b"steady2", b"steady3"]
    rows = list(csv.DictReader(result.read_file("results.csv").decode().splitlines()))
    assert [(row["verdict"], row["loss"], row["out"]) for row in rows[:2]] == [
        ("pass", "1", "cfg=lucky,seed=1"),
        ("fail", "", ""),
    ]
    assert json.loads(result.read_file("results.jsonl").splitlines()[-1])["fields"] == {"cfg.kernel": "=1+1"}


def test_gathering_works_across_a_resume_and_from_the_cache(project):
    project.write("mended")
    project.suite(
        SWEEP
        + "    cache = true\n    [tasks.all]\n    run = 'cat {gather.train}/*/model'\n    cache = true\n    tools = []"
    )
    project.suite(project.suite_text.replace("    cache = true\n    [", "    cache = true\n    tools = []\n    ["))
    assert not project.run().entries["all"]["cached"]
    assert project.run().entries["all"]["cached"]
    project.suite(project.suite_text.replace("/model'", "/model | wc -l'")).run("--resume")
    assert int(project.stdout("all")) == 9


def test_an_axis_may_be_called_gather_or_checkpoint(project):
    project.suite(
        "axes = { gather = [{ name = 'a', t = 'b' }], checkpoint = ['c'] }\ntasks.t.run = 'echo {gather.t} {checkpoint}'"
    )
    assert project.stdout(project.run().only["id"]) == b"b c\n"


def test_a_series_is_thinned_evenly_and_keeps_its_ends(project):
    project.task("""
        run = "seq 10000 | sed 's/^/step /' >>{metrics}; echo once 1 >>{metrics}; echo loss=3 loss=2; echo loss=1"
        metrics.loss = 'loss=(\\S+)'
    """)
    for run in (covey.open_run(), covey.merge(project.report)):
        series = run.result("t").series()
        assert series["loss"] == [(1, 3), (2, 2), (3, 1)]
        assert series["step"] == [(n, n) for n in (*range(1, 10000, 32), 10000)]
        assert "once" not in series
    assert "loss: █▅▁ from 3 to 1" in project.covey("show", "t").out
