"""fetch, rm and clean."""

import os
import signal

import psutil
import pytest
from support import wait_until

import covey
from covey.model.result import TaskRecord
from covey.store.database import Database
from covey.store.writer import RunWriter


def tree(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def disk_use(project):
    return sum(path.stat().st_size for path in (project / ".covey").rglob("*") if path.is_file())


def test_fetch_writes_a_tree(project):
    project.write("line", '{"name": "..", "run": "true"}')
    script = "echo hi; cp line {children}; cd {out}; mkdir -p d empty; echo {p} >d/x; chmod +x d/x; ln -s d/x link"
    project.run("-a", "p=../../up", "--", script)
    for _ in range(2):
        assert project.covey("fetch", "1", "got").out == "Wrote 2 tasks below got\n"
    task = project / "got/cmd/p=..%2F..%2Fup"
    outputs = {"verdict", "stdout", "stderr"}
    assert tree(task) == {*outputs, "out/d/x", "out/link", *(f"children/%2E%2E/{name}" for name in outputs)}
    assert ((task / "stdout").read_text(), (task / "out/link").read_text()) == ("hi\n", "../../up\n")
    assert os.access(task / "out/d/x", os.X_OK)
    assert (task / "out/empty").is_dir()


@pytest.mark.parametrize(
    ("link", "target"), [("cmd", "."), ("cmd/stdout", "new"), ("cmd/out", "."), ("cmd/out/f", "old")]
)
def test_fetch_follows_no_link(project, link, target):
    project.run("--", "echo hi; echo data >{out}/f")
    outside = project.write("outside/old", "old").parent
    (project / "got" / link).parent.mkdir(parents=True)
    (project / "got" / link).symlink_to(outside / target)
    assert "in the way" in project.refusal("fetch", "1", "got")
    assert tree(outside) == {"old"}
    assert (outside / "old").read_text() == "old"


def test_rm_takes_only_the_fallbacks_of_its_run(project):
    for number in (1, 2):
        project.run("--", "true")
        writer = RunWriter(Database(".covey"), number, known_ids=(), on_stored=lambda _count: None)
        writer.add_fallback(TaskRecord(0, "cmd", covey.Verdict.ERROR))
        writer.failure = covey.RunError("a run that ends well drops its fallbacks itself")
        with pytest.raises(covey.RunError):
            writer.close("", [], slots=1, seconds=0)
    project.covey("rm", "1")
    assert Database(".covey").query("SELECT run FROM results ORDER BY run") == [(-2,), (2,)]


@pytest.mark.slow
def test_rm_gives_the_space_back_and_keeps_what_others_use(project):
    project.run("--", "echo same; echo same >{out}/f")
    before = disk_use(project)
    project.suite("""
        axes.n.range = [1, 100_000]
        tasks.many = { run = "true {n}", skip = "only a row is wanted" }
        tasks.large.run = "head -c 1000000 /dev/urandom | tee {out}/large; echo same | tee {out}/f >&2"
    """).covey("run")
    assert disk_use(project) > before + 10_000_000
    assert "there is no run 9" in project.refusal("rm", "2", "9")
    assert project.covey("rm", "2").out.startswith("Removed 1 run; ")
    assert disk_use(project) < before + 20_000
    result = covey.open_run().result("cmd")
    assert result.stdout == result.read_file("f") == b"same\n"
    assert covey.run(covey.Suite().task("t", run="true")).number == 3


def test_a_removed_run_does_not_read_as_green(project):
    run = covey.run(covey.Suite().task("t", run="false"))
    covey.remove_runs(1)
    for read in (lambda: run.counts, lambda: covey.write_junit(run, "r.xml"), lambda: covey.write_json(run, "r")):
        with pytest.raises(covey.InputError, match="has been removed"):
            read()


def test_the_store_keeps_a_bounded_number_of_runs(project, monkeypatch):
    monkeypatch.setenv("COVEY_KEEP_RUNS", "2")
    for _ in range(7):
        project.run("--", "head -c 100000 /dev/urandom")
    assert [run.number for run in covey.list_runs()] == [5, 6, 7]
    assert disk_use(project) < 450_000


def test_clean_removes_only_what_covey_made(project):
    project.run("--", "touch {shared}/ccache; echo x >{out}/f")
    process = project.start("run", "--scratch", "fast", "--", "touch {scratch}/junk; sleep 99")
    project.wait_for("sleep")
    everyone = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # as a power cut would
        for victim in everyone:
            victim.send_signal(number)
    project.finish(process)
    wait_until(lambda: not project.processes())
    mine = [project.write(name) for name in ("fast/covey-mine/file", ".covey/files/notes", ".covey/notes")]
    assert len(os.listdir("fast")) == 2
    assert project.covey("clean", "--keep", "1").out.startswith("Removed 1 run, 1 scratch folder; ")
    assert os.listdir("fast") == ["covey-mine"]
    assert tree(project / ".covey/files") == {"notes"}
    assert all(path.exists() for path in mine)
    assert (project / ".covey/shared/ccache").exists()
    covey.clean(shared=True)
    assert not (project / ".covey/shared").exists()


def test_clean_spares_a_run_that_goes_on(project):
    project.suite("""
        tasks.build.run = "echo data >{out}/f"
        tasks.wait.run = "touch up {scratch}/s; until test -e go; do sleep 0.02; done; rm {scratch}/s"
        tasks.wait.needs = "build"
        tasks.use = { run = "grep data {needs.build}/f", needs = "wait" }
    """)
    process = project.start_run()
    wait_until((project / "up").exists)
    assert covey.clean(keep=0).deferred
    project.write("go")
    assert project.finish(process).status == 0
