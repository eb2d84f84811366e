"""What is particular to a job under a real mpiexec."""

import contextlib
import subprocess
import sys
import time

import psutil
import pytest
from support import mpiexec, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def job(project):
    project.launcher, project.run_options = mpiexec(3), ["--on", "mpi", "-j2"]
    return project


def ranks_of(process):
    below = psutil.Process(process.pid).children(True)
    return {int(each.environ()["PMI_RANK"]): each for each in below if each.parent().name().startswith("hydra_pmi")}


@pytest.mark.parametrize("launched", [True, False])
def test_one_rank_alone_runs_the_tasks(job, launched):
    job.launcher = mpiexec(1) if launched else []
    assert job.task('run = "env"').status == 0 and b"PMI_" not in job.stdout("t")


def test_only_rank_0_speaks_and_its_status_is_the_jobs(job):
    outcome = job.run("-a", "n=1..8", "--", "sleep 0.2; [ {n} != 8 ]")
    assert outcome.status == 1 and outcome.out.count("Run 1: 8 tasks in 4 slots") == 1
    assert {task["worker"].partition("/")[2] for task in outcome.tasks} == {"1", "2"}
    for mistake in ("absent.toml", "--retries=x"):
        outcome = job.run(mistake)
        assert outcome.status == 2 and outcome.err.count("covey: ") == 1, outcome


def test_a_task_and_an_axis_may_be_mpi_programs_of_their_own(job):
    job.write("size.py", "from mpi4py import MPI; print(MPI.COMM_WORLD.size)")
    size = f"{sys.executable} size.py"
    job.suite(f"""
        axes.n.command = "{size}"
        tasks.t = {{ run = "{size}; {" ".join(mpiexec(2))} {size}; : {{n}}", timeout = 60 }}
    """)
    assert job.run().status == 0 and b"".join(job.stdout("t[n=1]").split()) == b"122"


def test_no_rank_spins_while_it_waits(job):
    process = job.start_run("--", "sleep", "999")
    job.wait_for("sleep")
    ranks = ranks_of(process).values()
    before = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(2)
    assert max(sum(rank.cpu_times()[:2]) - then for rank, then in zip(ranks, before, strict=True)) < 0.3
    process.terminate()
    job.finish(process)


@pytest.mark.parametrize("ending", ["a rank is killed", "every process gets TERM"])
def test_a_job_that_ends_early_leaves_a_run_that_resumes(job, ending):
    process = job.start_run("-a", "n=1..9", "--", "echo {n} >>log; [ {n} -lt 4 ] || [ -e go ] || sleep 999")
    job.wait_for("sleep", 4)
    wait_until(lambda: "3 pass" in job.covey("status").out)
    if "TERM" in ending:  # as Slurm does it, and the tasks first, which is the worst order
        for each in reversed(
            [each for each in job.processes() if "hydra" not in each.name() and each.pid != process.pid]
        ):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.terminate()
        assert [*job.finish(process).verdicts.values()] == ["pass"] * 3 + ["cancelled"] * 6
    else:
        ranks_of(process)[2].kill()
        assert job.finish(process).status != 0
    wait_until(lambda: not job.processes(), 30)
    job.log(), job.write("go")
    assert job.run("--resume").status == 0 and sorted(job.log()) == [*"456789"]


def test_a_program_runs_twice_and_checks_and_cleans_in_one_job(job):
    script = """
import covey
for n in (1, 2):
    print(covey.run(covey.Suite().task("t", run=["cat", "main.py"], inputs="main.py"), on="mpi", ship=True).ok)
print(len(covey.check(on="mpi")), covey.clean(on="mpi").freed_bytes)
"""
    output = subprocess.check_output([*job.launcher, sys.executable, job.write("main.py", script)], timeout=120)
    assert output == b"True\nTrue\n3 %d\n" % len(script)
