"""What is particular to a run under a real mpiexec."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest
from support import mpiexec, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def mpi(project):
    """A project whose runs have a coordinator's rank and two workers' ranks, with two slots each."""
    project.launcher = mpiexec(3)
    project.run_options = ["--on", "mpi", "-j2"]
    return project


def ranks_of(process):
    below = psutil.Process(process.pid).children(True)
    return {int(each.environ()["PMI_RANK"]): each for each in below if each.parent().name().startswith("hydra_pmi")}


@pytest.mark.parametrize("launched", [True, False])
def test_one_rank_alone_runs_the_tasks(mpi, launched):
    mpi.launcher = mpiexec(1) if launched else []
    assert mpi.task('run = "env"').status == 0
    assert b"PMI_" not in mpi.stdout("t")


def test_only_rank_0_prints_and_its_status_is_that_of_mpiexec(mpi):
    outcome = mpi.run("-a", "n=1..8", "--", "sleep 0.2; [ {n} != 8 ]")
    assert outcome.status == 1
    assert outcome.out.count("Run 1: 8 tasks in 4 slots") == 1
    assert {task["worker"].partition("/")[2] for task in outcome.tasks} == {"1", "2"}


@pytest.mark.parametrize("mistake", ["absent.toml", "--retries=x"])
def test_a_mistake_is_reported_once(mpi, mistake):
    outcome = mpi.run(mistake)
    assert outcome.status == 2, outcome
    assert outcome.err.count("covey: ") == 1, outcome


def test_a_task_and_an_axis_may_be_mpi_programs_of_their_own(mpi):
    mpi.write("size.py", "from mpi4py import MPI; print(MPI.COMM_WORLD.size)")
    size = f"{sys.executable} size.py"
    mpi.suite(f"""
        axes.n.command = "{size}"
        tasks.t = {{ run = "{size}; {" ".join(mpiexec(2))} {size}; : {{n}}", timeout = 60 }}
    """)
    assert mpi.run().status == 0
    assert b"".join(mpi.stdout("t[n=1]").split()) == b"122"


def test_no_rank_spins_while_it_waits(mpi):
    process = mpi.start_run("--", "sleep", "999")
    mpi.wait_for("sleep")
    ranks = ranks_of(process).values()
    before = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(2)  # the span over which their CPU time is measured
    assert max(sum(rank.cpu_times()[:2]) - then for rank, then in zip(ranks, before, strict=True)) < 0.3
    process.terminate()
    mpi.finish(process)


@pytest.mark.parametrize("ending", ["a rank is killed", "every process gets TERM"])
def test_an_mpiexec_that_ends_early_leaves_a_run_that_resumes(mpi, ending):
    process = mpi.start_run("-a", "n=1..9", "--", "echo {n} >>log; [ {n} -lt 4 ] || [ -e go ] || sleep 999")
    mpi.wait_for("sleep", 4)
    wait_until(lambda: "3 pass" in mpi.covey("status").out)
    if "TERM" in ending:  # as Slurm does it, and the tasks first, which is the worst order
        below = [each for each in mpi.processes() if "hydra" not in each.name() and each.pid != process.pid]
        for each in reversed(below):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.terminate()
        assert [*mpi.finish(process).verdicts.values()] == ["pass"] * 3 + ["cancelled"] * 6
    else:
        ranks_of(process)[2].kill()
        assert mpi.finish(process).status != 0
    wait_until(lambda: not mpi.processes(), 30)
    mpi.log()
    mpi.write("go")
    assert mpi.run("--resume").status == 0
    assert sorted(mpi.log()) == [*"456789"]


def test_a_program_runs_twice_and_checks_and_cleans_under_one_mpiexec(mpi):
    script = """
import covey
for n in (1, 2):
    print(covey.run(covey.Suite().task("t", run=["cat", "main.py"], inputs="main.py"), on="mpi", ship=True).ok)
print(len(covey.check(on="mpi")), covey.clean(on="mpi").freed_bytes)
"""
    output = subprocess.check_output([*mpi.launcher, sys.executable, mpi.write("main.py", script)], timeout=120)
    assert output == b"True\nTrue\n3 %d\n" % len(script)
