"""The recipes of examples/slurm, under a real Slurm whose two nodes are network namespaces."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import REPOSITORY, read_entries, require, require_modules, wait_until
from support.clusters import Network

pytestmark = pytest.mark.slow

CONFIGURATION = """
ClusterName=test
SlurmctldHost=a({a})
SlurmUser=root
AuthInfo=socket={own}/munge.socket
StateSaveLocation={own}
SlurmdSpoolDir={own}/spool-%n
SlurmctldPidFile={own}/controller.pid
SlurmdPidFile={own}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=a NodeAddr={a} CPUs=2
NodeName=b NodeAddr={b} CPUs=2
PartitionName=all Nodes=a,b Default=YES
"""


@pytest.fixture
def slurm(project, tmp_path_factory, monkeypatch):
    """Yields the words before a command that runs on the first node."""
    require("slurmctld", "slurmd", "sbatch", "munged")
    require_modules("distributed", "cryptography", "mpi4py")
    own = tmp_path_factory.mktemp("slurm")
    monkeypatch.setenv("SLURM_CONF", str(own / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with Network("a", "b") as network:
        (own / "slurm.conf").write_text(CONFIGURATION.format(own=own, **network.addresses))
        (own / "hosts").write_text("".join(f"{address} {host}\n" for host, address in network.addresses.items()))
        (own / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which, unused, touches no control group
        (own / "key").write_bytes(os.urandom(128))

        def on(host):
            return [*network.on(host), "sh", "-ec", 'mount --bind "$0" /etc/hosts; exec "$@"', own / "hosts"]

        files = [f"--{option}={own}/munge.{option}" for option in ("socket", "pid-file", "seed-file")]
        daemons = [subprocess.Popen([*on("a"), "munged", "-Ff", f"--key-file={own}/key", *files])]
        try:
            wait_until((own / "munge.socket").exists)
            for host, daemon in (("a", "slurmctld"), ("a", "slurmd"), ("b", "slurmd")):
                daemons.append(subprocess.Popen([*on(host), daemon, "-D"]))
            wait_until(lambda: subprocess.run([*on("a"), "sinfo", "-ho%t"], capture_output=True).stdout == b"idle\n")
            yield on("a")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)


@pytest.mark.parametrize("recipe", ["mpi", "dask"])
def test_a_recipe_runs_on_both_nodes_and_can_be_cancelled_and_resumed(project, slurm, recipe):
    project.suite("""
        axes.n.range = [1, 40]
        tasks.t.run = '''echo $(uname -n)${PMI_RANK:-} >>log
        [ {n} -lt 30 ] || [ -e go ] || sleep 999; sleep 0.5; [ {n} != 3 ]'''
    """)
    submit = [*slurm, "sbatch", "--wait", "-N2", REPOSITORY / f"examples/slurm/{recipe}.sbatch", "--json", "r.jsonl"]
    with subprocess.Popen(submit) as sbatch:
        project.wait_for("sleep", 1)
        wait_until(lambda: "28 pass" in project.covey("status").out)
        subprocess.run([*slurm, "scancel", "1"], check=True)
        sbatch.wait(90)
    # sbatch returns once the job is marked as cancelled, but it stays in the queue until its processes have ended.
    wait_until(lambda: not subprocess.run([*slurm, "squeue", "-h"], capture_output=True, check=True).stdout)
    verdicts = [entry["verdict"] for entry in read_entries("r.jsonl").values()]
    assert verdicts == ["pass", "pass", "fail", *["pass"] * 26, *["cancelled"] * 11]
    assert {*project.log()} == {"a", "b"}
    project.write("go")
    assert subprocess.run([*submit, "--resume"], timeout=120).returncode == 1
    assert len(project.log()) == 11
