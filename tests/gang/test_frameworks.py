"""Each preset against its framework."""

import os
import shutil
import subprocess
import sys

import pytest
from support import REPOSITORY, require_modules
from support.clusters import Cluster, Network

pytestmark = pytest.mark.slow

SUMS = {1: b"1\n", 2: b"3\n", 4: b"10\n"}


@pytest.fixture
def torch(project, monkeypatch):
    require_modules("torch")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    shutil.copytree(REPOSITORY / "examples/torch", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".covey"))
    return project


def test_torch_all_reduces_at_each_size(torch, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    assert torch.run("-j2").status == 0
    assert {n: torch.stdout(f"all-reduce[n={n}]") for n in SUMS} == SUMS


def test_torch_across_two_hosts_that_have_further_networks(torch):
    with (
        Network("head", "a", "b") as network,
        Cluster(torch, network.on("head"), ["--host", network.addresses["head"]]) as cluster,
    ):
        for name in "ab":
            bridge = "ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0"
            subprocess.run([*network.on(name), "sh", "-ec", bridge], check=True)
            cluster.workers(name, launcher=network.on(name, torch.folder), options=["-j2"])
        torch.launcher = network.on("head")
        with open("covey.toml", "a") as suite:
            suite.write('[[tasks.all-reduce.rules]]\nwhen.n = 2\ngang = { size = 2, preset = "torch", spread = true }')
        outcome = torch.run()
        assert outcome.status == 0
        assert {n: torch.stdout(f"all-reduce[n={n}]") for n in SUMS} == SUMS
        assert [len({member["worker"] for member in task["members"]}) for task in outcome.tasks] == [1, 2, 2]


def test_the_torch_preset_sets_what_torchrun_does(torch):
    show = 'env | grep -E "^(TORCH|MASTER_|.*RANK=|.*WORLD_SIZE|ROLE_|OMP_)" | grep -v ^COVEY | sort >$WHO-$RANK'
    torch.task(f"run = '{show}'\nenv.WHO = 'covey'\ngang = {{ size = 2, preset = 'torch' }}", "-j2")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python"]
    subprocess.run([*torchrun, "sh", "-c", show], env=os.environ | {"WHO": "torchrun"}, check=True)
    ours, theirs = (
        dict(line.split("=", 1) for line in (torch / f"{who}-1").read_text().splitlines())
        for who in ("covey", "torchrun")
    )
    differing = {name for name in theirs if ours.get(name) != theirs[name]}
    own_to_each = {"MASTER_ADDR", "MASTER_PORT", "ROLE_NAME", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"}
    assert differing - own_to_each <= {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}
    assert own_to_each <= ours.keys()


def test_jax_gathers_from_every_process(project):
    require_modules("jax")
    project.write(
        "gather.py",
        "import sys, jax\nfrom jax.experimental import multihost_utils\n"
        "jax.distributed.initialize(num_processes=int(sys.argv[1]), process_id=int(sys.argv[2]))\n"
        "print(multihost_utils.process_allgather(jax.process_index() + 5))\n",
    )
    run = f'run = ["{sys.executable}", "gather.py", "{{gang.size}}", "{{gang.rank}}"]'
    assert project.task(f'{run}\ngang = {{ size = 2, preset = "jax" }}\ntimeout = 150', "-j2").status == 0
    assert project.stdout("t").endswith(b"[5 6]\n")
