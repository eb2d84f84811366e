"""cpus, memory and gpus. No GPU is used: these check the variables, and a script stands in for nvidia-smi."""

import os

import pytest

from covey.system import gpus
from covey.system.gpus import CUDA, HIP, OPENCL, ROCR, VisibleGpus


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
    assert task["verdict"] == "error" and task["reason"].startswith(reason)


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
    project.run("--", "echo $CUDA_VISIBLE_DEVICES")
    assert project.stdout("cmd") == b"4,GPU-ab,7,-1,9\n"


def test_gpus_are_detected_by_uuid(project, monkeypatch):
    listing = "GPU 0: A (UUID: GPU-a)\nGPU 1: B (UUID: GPU-b)\n  MIG 1g.5gb Device 0: (UUID: MIG-c)"
    project.write("bin/nvidia-smi", f"#!/bin/sh\necho '{listing}'", executable=True)
    monkeypatch.setenv("PATH", f"{project / 'bin'}:{os.environ['PATH']}")
    assert VisibleGpus(None).entries == ["GPU-a", "MIG-c"]


@pytest.fixture
def hardware(project, monkeypatch):
    """Returns a function that gives this host the cards of the named vendors, and no others."""

    def install(*vendors):
        listing = "GPU 0: A (UUID: GPU-a)" if "nvidia" in vendors else ""
        project.write("bin/nvidia-smi", f"#!/bin/sh\necho '{listing}'", executable=True)
        project.write("nodes/0/properties", "simd_count 0\n")  # the CPU
        project.write("nodes/1/properties", f"simd_count {304 if 'amd' in vendors else 0}\n")

    monkeypatch.setenv("PATH", f"{project / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr(gpus, "_AMD_NODES", str(project / "nodes"))
    monkeypatch.setattr(gpus, "_NVIDIA_DRIVER", str(project / "no-driver"))
    return install


@pytest.mark.parametrize(
    ("vendors", "named", "expected"),
    [
        (["nvidia"], [CUDA, ROCR, OPENCL], {CUDA: "3"}),
        (["nvidia", "amd"], [CUDA, ROCR], {CUDA: "3"}),
        ([], [CUDA, ROCR], {CUDA: "3"}),
        (["amd"], [CUDA, ROCR, OPENCL], {ROCR: "3", CUDA: "0", OPENCL: "0"}),
        (["amd"], [CUDA], {ROCR: "3", CUDA: "0"}),
        (["nvidia", "amd"], [ROCR], {ROCR: "3"}),
    ],
)
def test_the_hardware_tells_the_vendor_when_slurm_sets_the_variables_of_all(
    hardware, monkeypatch, vendors, named, expected
):
    hardware(*vendors)
    for name in named:
        monkeypatch.setenv(name, "2,3")
    assert VisibleGpus(None).entries == ["2", "3"]
    assert VisibleGpus(None).variables([1]) == {name.encode(): value.encode() for name, value in expected.items()}


def test_the_variable_of_a_vendor_that_is_not_there_is_ignored(hardware, monkeypatch):
    hardware("nvidia")
    monkeypatch.setenv(ROCR, "2,3")
    assert VisibleGpus(None).variables([0]) == {CUDA.encode(): b"GPU-a"}


def test_the_two_layers_of_amd_do_not_hide_each_other(hardware, monkeypatch):
    hardware("amd")
    monkeypatch.setenv(ROCR, "3,5,6")
    monkeypatch.setenv(HIP, "1,2")
    assert VisibleGpus(None).variables([1]) == {ROCR.encode(): b"6", HIP.encode(): b"0"}
    assert VisibleGpus(None).variables([])[ROCR.encode()] == b""
