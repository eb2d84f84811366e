"""`covey tail`, {checkpoint} and --resume --run. `backends/test_conformance.py` has them on every backend."""

import contextlib
import os
import pty
import signal

import psutil
import pytest
from support import read_until, wait_until
from support.clusters import Cluster

import covey

pytestmark = pytest.mark.slow

COUNT = "echo x >>{checkpoint}/count; wc -l <{checkpoint}/count | tr -d ' '"


def test_tail_waits_for_its_task_and_follows_each_attempt(project):
    project.suite("""
        tasks.first.run = "until test -e go; do sleep 0.02; done"
        tasks.t = { run = "echo begun; sleep 0.6; echo oops >&2; test -e again || { touch again; false; }", needs = "first", retries = 1 }
    """)
    run = project.start_run()
    project.wait_for("sleep")
    tail = project.start("tail", "t", text=True)
    assert tail.stderr.readline() == "[covey: t is waiting: needs first]\n"
    project.write("go")
    assert (tail.stdout.read(), tail.wait()) == ("begun\nbegun\n", 0)
    assert "[covey: attempt 2]" in tail.stderr.read()
    tail.communicate()
    assert project.finish(run).status == 0


def test_tail_of_a_task_that_has_ended_gives_its_end(project):
    project.run("-a", "n=1,2", "--", "seq 100000; exit {n}")
    outcome = project.covey("tail", "*1*")
    assert (outcome.status, outcome.out[-13:]) == (1, "99999\n100000\n")
    assert "bytes of stdout are left out" in outcome.err
    assert "it could mean cmd[n=1], cmd[n=2]" in project.refusal("tail", "*")
    assert "there is no task" in project.refusal("tail", "other")


def test_tail_of_a_repeated_task_gives_its_worst_turn(project):
    project.run("--repeat", "3", "--", "echo {repeat}; test {repeat} != 2")
    outcome = project.covey("tail", "cmd")
    assert (outcome.status, outcome.out) == (1, "2\n")


def test_tail_follows_a_rank_of_a_gang(project):
    project.suite("tasks.t = { run = 'echo rank {gang.rank}; until test -e go; do sleep 0.02; done', gang.size = 2 }")
    run = project.start_run("-j2")
    project.wait_for("sleep")
    tail = project.start("tail", "t", "--rank", "1", text=True)
    assert read_until(tail, "rank") == "rank 1\n"
    project.write("go")
    assert (tail.communicate()[0], project.finish(run).status) == ("", 0)


def test_a_checkpoint_lasts_as_long_as_its_run_and_its_command(project):
    suite = f'tasks.t = {{ run = "{COUNT}; sleep 9", timeout = 0.2 }}'
    project.suite(suite).run()
    project.run()
    assert project.stdout("t") == b"1\n"
    assert project.run("--resume", "--run", "1").only["run"] == 1
    assert project.stdout("t", "--run", "1") == b"2\n"
    outcome = project.suite(suite.replace("sleep 9", "true")).run("--resume", "--run", "1")
    assert outcome.only["notes"] == ["it began with an empty {checkpoint}, since its command or inputs have changed"]
    assert os.listdir(".covey/checkpoints") == ["2"]
    covey.remove_runs(2)
    assert os.listdir(".covey/checkpoints") == []


@pytest.mark.parametrize("reads", ['inputs = "data"', 'env.DATA = "{needs.data}"'])
def test_a_killed_task_goes_on_unless_its_data_has_changed(project, reads):
    project.write("data", "old")
    project.suite(f"""
        tasks.data = {{ run = "cp data {{out}}", inputs = "data" }}
        tasks.t = {{ run = "{COUNT}; kill -KILL $$", {reads} }}
    """).run()
    assert project.run("--resume").entries["t"]["continued"]
    project.write("data", "new")
    assert "continued" not in project.run("--resume").entries["t"]
    assert project.stdout("t") == b"1\n"


def test_the_time_of_a_continued_attempt_is_no_sample(project):
    run = "test {n} = 1 -o -e {checkpoint}/x || { touch {checkpoint}/x; false; }"
    project.suite(f"axes.n = [1, 2]\ntasks.t = {{ run = '{run}', retries = 1 }}").run()
    assert [row.axes for row in covey.metric_table(covey.open_run(), "seconds").rows] == [{"n": "1"}]
    assert [cell.samples for cell in covey.compare("n=1", "n=2").cells] == [(1, 0)]


def test_a_run_with_a_checkpoint_is_not_removed_for_newer_ones(project, monkeypatch):
    monkeypatch.setenv("COVEY_KEEP_RUNS", "1")
    project.run("--", f"{COUNT}; false")
    for _ in range(3):
        covey.run(covey.Suite().task("t", run="true"))
    assert [run.number for run in covey.list_runs()] == [1, 4]


def test_a_checkpoint_moves_between_workers_that_see_the_store_and_those_that_do_not(project):
    script = f"{COUNT}; mkdir -p {{checkpoint}}/d; test -L {{checkpoint}}/latest || ln -s {{checkpoint}}/count {{checkpoint}}/latest; test -d {{checkpoint}}/d -a -e {{checkpoint}}/latest; sleep 9"
    project.suite(f'tasks.t = {{ run = "{script}", timeout = 0.5 }}').run("--ship")
    for attempt, options in enumerate(([], ["--ship"], ["--ship"], []), 2):
        assert project.run("--resume", *options).only["verdict"] == "timeout"
        assert int(project.stdout("t")) == attempt
    assert not [name for _, _, names in os.walk(".covey/files") for name in names]


def test_a_lost_worker_leaves_its_last_copy_even_of_a_folder_that_always_changes(project):
    project.suite(
        """
        [tasks.t]
        run = """
        + '"""'
        + """
            test ! -e {checkpoint}/log || exit 0
            touch {checkpoint}/log
            head -c 30000000 /dev/urandom >{checkpoint}/model
            (while :; do echo x >>{checkpoint}/log; done) & sleep 99
        """
        + '"""'
    )
    with Cluster(project) as cluster:
        (first,) = cluster.workers("a")
        run = project.start_run("--ship")
        wait_until(lambda: list((project / ".covey").glob("checkpoints/1/*/*/packed-*")))
        cluster.workers("b")
        worker = psutil.Process(first.pid)
        for each in (worker, *worker.children(recursive=True)):  # the worker first, or it would start another agent
            with contextlib.suppress(psutil.NoSuchProcess):  # its slot may have killed it already
                each.send_signal(signal.SIGKILL)
        task = project.finish(run).only
    assert (task["verdict"], task["worker"], task["lost_attempts"]) == ("pass", "b", 1)


def test_a_gang_shares_the_checkpoint_of_its_first_rank(project):
    script = "cat {checkpoint}/* && exit; echo {gang.rank} >{checkpoint}/{gang.rank}; sleep 9"
    project.suite(f'tasks.t = {{ run = "{script}", gang.size = 2, timeout = 1, retries = 1 }}')
    result = covey.run(ship=True, jobs=2).result("t")
    assert [member.result.stdout for member in result.members()] == [b"0\n", b"0\n"]
    assert "only what rank 0 writes to {checkpoint} is kept" in " ".join(result.attempt(1).notes)


def test_a_resume_offers_the_workers_of_its_run(project):
    with Cluster(project) as cluster:
        cluster.workers("a")
        project.suite(f'tasks.t = {{ run = "{COUNT}; sleep 9", timeout = 0.2 }}').run()
        ours, theirs = pty.openpty()
        os.write(ours, b"\n")
        project.finish(project.start("run", "--resume", stdin=theirs, stderr=theirs))
        assert b"Go on there?" in os.read(ours, 4096)
        assert covey.open_run().result("t").worker == "a"
        os.close(ours)
        os.close(theirs)
    assert "note: Run 1 ran with --on " in project.covey("run", "--resume").err
    assert project.stdout("t") == b"3\n"
