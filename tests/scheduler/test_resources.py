"""cpus, memory and gpus. No GPU is used: these check the variables."""

import pytest

from covey.system.gpus import CUDA, HIP, OPENCL, ROCR


@pytest.fixture(autouse=True)
def no_inherited_gpus(monkeypatch):
    for name in (CUDA, HIP, OPENCL, ROCR):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("field", "options", "at_once"),
    [
        ("cpus = 2", [], 2),
        ("cpus = 'all'", [], 1),
        ("memory = '1.5G'", ["--memory", "5G"], 3),
        ("gpus = 2", ["--gpus", "5"], 2),
    ],
)
def test_nothing_is_oversubscribed(project, field, options, at_once):
    project.suite(
        f"axes.n.range = [1, 6]\n[tasks.t]\nover = 'n'\nrun = 'echo + >>log; sleep 0.4; echo - >>log'\n{field}"
    )
    assert project.run("-j5", *options).status == 0
    log = project.log()
    assert max(log[:end].count("+") - log[:end].count("-") for end in range(len(log))) == at_once


def test_a_task_is_told_its_share(project):
    project.suite("axes.n = [1, 3, 'all']\ntasks.t = { run = 'echo $(({cpus}))', cpus = '{n}' }").run("-j4")
    assert [project.stdout(f"t[n={n}]") for n in (1, 3, "all")] == [b"1\n", b"3\n", b"4\n"]


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        ("gpus = 99", "needs 99 GPUs, but the run has 1; --gpus declares them"),
        ("cpus = 3", "needs 3 cpus, but the run has 2; raise -j"),
        ("memory = '900T'", "needs 921600 GiB of memory"),
    ],
)
def test_a_task_that_can_never_fit_says_why(project, field, reason):
    task = project.task(f"run = 'true'\n{field}", "-j2", "--gpus", "1").only
    assert task["verdict"] == "error"
    assert task["reason"].startswith(reason)


@pytest.mark.parametrize(("field", "message"), [("memory = 512", "a size with its unit"), ("cpus = '{n}'", "not x")])
def test_wrong_amounts_are_refused(project, field, message):
    assert message in project.suite(f"axes.n = [1, 'x']\n[tasks.t]\nrun = 'true'\n{field}").refusal("run")


def test_each_task_sees_only_its_entries_of_the_inherited_list(project, monkeypatch):
    monkeypatch.setenv(CUDA, "4,GPU-ab,7,-1,9")
    project.suite("""
        axes.n = [2, 1, 0]
        [tasks.t]
        run = "echo $CUDA_VISIBLE_DEVICES; touch {n}; until test -e 0 -a -e 1 -a -e 2; do sleep 0.02; done"
        gpus = "{n}"
    """).run("-j3")
    assert [project.stdout(f"t[n={n}]") for n in (2, 1, 0)] == [b"4,GPU-ab\n", b"7\n", b"\n"]


def test_a_task_that_asks_for_no_number_of_gpus_sees_the_whole_inherited_list(project, monkeypatch):
    monkeypatch.setenv(CUDA, "4,GPU-ab,7,-1,9")
    project.run("--", "echo $CUDA_VISIBLE_DEVICES")
    assert project.stdout("cmd") == b"4,GPU-ab,7,-1,9\n"
