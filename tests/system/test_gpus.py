"""Which GPUs a host has, and the variables that give them to a task. A script stands in for nvidia-smi."""

import os

import pytest

from covey.system import gpus
from covey.system.gpus import CUDA, HIP, OPENCL, ROCR, VisibleGpus


@pytest.fixture(autouse=True)
def no_inherited_gpus(monkeypatch):
    for name in (CUDA, HIP, OPENCL, ROCR):
        monkeypatch.delenv(name, raising=False)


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


def test_minus_one_hides_all_of_amds(hardware, monkeypatch):
    hardware("amd")
    assert VisibleGpus(None).entries
    monkeypatch.setenv(HIP, "-1")
    assert VisibleGpus(None).entries == []


def test_the_two_layers_of_amd_do_not_hide_each_other(hardware, monkeypatch):
    hardware("amd")
    monkeypatch.setenv(ROCR, "3,5,6")
    monkeypatch.setenv(HIP, "1,2")
    assert VisibleGpus(None).variables([1]) == {ROCR.encode(): b"6", HIP.encode(): b"0"}
    assert VisibleGpus(None).variables([])[ROCR.encode()] == b""
