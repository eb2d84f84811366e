"""Workers that come, go and break, on real Dask clusters."""

import contextlib
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys

import psutil
import pytest
from support import mpiexec, read_until, require_modules, wait_until

import covey

pytestmark = pytest.mark.slow

ON_A = "echo $WORKER >>log; [ $WORKER != a ] || { setsid sleep 999 & sleep 999; }"


def workers_of(outcome):
    return {task["worker"] for task in outcome.tasks}


def test_the_scheduler_and_a_worker_listen_on_loopback_and_greet_no_stranger(cluster):
    (worker,) = cluster.workers("a")
    for process in (cluster.scheduler, worker):
        (port,) = [each.laddr for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"]
        assert port.ip == "127.0.0.1"
        context = ssl.create_default_context()
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        greeting = b""  # Dask speaks first, to those whom it admits
        with contextlib.suppress(ssl.SSLError, ConnectionError), socket.create_connection(port, 10) as plain:
            greeting = context.wrap_socket(plain).recv(1)
        assert greeting == b""


def test_only_holders_of_the_private_join_file_get_in(project, cluster):
    from covey.backends.dask.nodes import new_join, write_join

    cluster.workers("a")
    assert cluster.join.stat().st_mode & 0o777 == 0o600
    other = new_join()
    address = json.loads(cluster.join.read_text())["address"]
    other.address = address
    write_join(other, "other.json")
    strangers = [address, address.replace("tls", "tcp"), "other.json"]
    for process in [project.start("run", "--on", on, "--", "touch", "ran") for on in strangers]:
        outcome = project.finish(process)
        assert outcome.status == 3, outcome
        assert outcome.err.startswith("covey: cannot reach the Dask scheduler at"), outcome
    assert project.covey("worker", "other.json", "--wait", "2").status == 3
    assert not (project / "ran").exists()
    assert not (project / ".covey").exists()


def test_tasks_wait_for_workers_with_their_labels_to_join(project, cluster):
    project.suite("""
        axes.gpu = ["a100", "h100"]
        tasks.t = { run = "true", labels = { gpu = "{gpu}" } }
        tasks.lab = { run = "true", labels = "lab" }
    """)
    process = project.start_run()
    assert process.stdout.readline() == b"Run 1: 3 tasks\n"
    assert b"waits up to 1m00s (--wait): no worker has joined" in process.stdout.readline()
    cluster.workers("a", options=["--label", "gpu=a100"])
    wait_until(lambda: "t[gpu=h100]: needs a worker with gpu=h100" in project.covey("status").out)
    cluster.workers("b", options=["--label", "lab"], COVEY_LABELS="gpu=h100")
    outcome = project.finish(process)
    placed = {task["id"]: task["worker"] for task in outcome.tasks}
    assert outcome.status == 0
    assert placed == {"t[gpu=a100]": "a", "t[gpu=h100]": "b", "lab": "b"}


def test_only_keeps_a_run_to_the_workers_with_a_label(project, cluster):
    cluster.workers("a", options=["--label", "gpu=a100"])
    cluster.workers("b", options=["--label", "lab"], COVEY_LABELS="gpu=h100")
    assert workers_of(project.run("--only", "gpu=a*", "-a", "n=1..40", "--", "true {n}")) == {"a"}
    reason = project.run("--only", "night", "--wait", "0", "--", "true").only["reason"]
    assert "b has group=lab, and --only asks for group=night" in reason


def test_each_worker_has_its_own_resources(project, cluster):
    cluster.workers("a")
    cluster.workers("b", options=["-j3", "--gpus", "4,5", "--memory", "1G"])
    outcome = project.suite("""
        tasks.wide = { run = "echo {cpus} $CUDA_VISIBLE_DEVICES", cpus = 2, gpus = 2 }
        tasks.large = { run = "true", memory = "1.5G" }
    """).run()
    assert [task["worker"] for task in outcome.tasks] == ["b", "a"]
    assert project.stdout("wide") == b"2 4,5\n"
    assert covey.open_run().slots == 4


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_tasks_of_a_dead_worker_run_elsewhere_at_once(project, cluster, monkeypatch, number):
    monkeypatch.setenv("COVEY_SILENCE", "1h")  # so the run cannot end by waiting for the worker's silence
    a, _ = cluster.workers("a", "b")
    process = project.start_run("--retries", "1", "-a", "n=1..2", "--", ON_A + "; false {n}")
    cluster.task_on("a")
    a.send_signal(number)
    outcome = project.finish(process)
    assert sorted((task["attempts"], task["lost_attempts"]) for task in outcome.tasks) == [(2, 0), (3, 1)]
    assert sorted(project.log()) == ["a", *"bbbb"]
    assert not project.processes("sleep")
    assert "attempt 1 does not count: the worker a is lost" in outcome.out
    assert "warning: a is lost" in outcome.out


def test_a_task_that_may_not_run_again_is_an_error(project, cluster):
    a, _ = cluster.workers("a", "b")
    project.suite(f'tasks.t = {{ run = "{ON_A}", rerun = false, over = "n" }}\naxes.n = [1, 2]')
    process = project.start_run()
    cluster.task_on("a")
    a.kill()
    (lost,) = [task for task in project.finish(process).tasks if task["verdict"] != "pass"]
    assert lost["verdict"] == "error"
    assert lost["reason"].endswith("it has rerun = false")
    assert project.run("--resume").status == 1
    assert sorted(project.log()) == ["a", "b"]


def test_every_task_that_may_have_run_twice_says_so(project, cluster):
    a, _ = cluster.workers("a", "b")
    project.write("pid", str(a.pid))
    script = "echo {n} >>log; [ $WORKER != a ] || [ {n} -lt 500 ] || kill -9 $(cat pid) || :"
    outcome = project.run("-a", "n=1..2000", "--", script)
    ran = project.log()
    assert outcome.status == 0
    assert any(task["lost_attempts"] for task in outcome.tasks)
    assert all(1 <= ran.count(task["axes"]["n"]) <= task["attempts"] for task in outcome.tasks)


def test_a_task_that_kills_its_worker_is_given_up(project, cluster):
    for name, worker in zip("abcd", cluster.workers(*"abcd", options=["-j2"]), strict=True):
        project.write(name, str(worker.pid))
    outcome = project.run("-a", "n=1..30", "--", "[ {n} != 3 ] || { kill -9 $(cat $WORKER); sleep 999; }; sleep 0.3")
    (red,) = [task for task in outcome.tasks if task["verdict"] != "pass"]
    assert (red["id"], red["verdict"], red["attempts"]) == ("cmd[n=3]", "error", 3)


def test_a_stopped_worker_ends_its_tasks_before_they_move_and_comes_back(project, cluster, monkeypatch):
    monkeypatch.setenv("COVEY_SILENCE", "5")
    (a,) = cluster.workers("a")
    process = project.start_run("--", ON_A + "; [ ! -e /proc/$(cat pid) ]; until [ -e go ]; do sleep 0.1; done")
    project.write("pid", str(cluster.task_on("a").pid))
    cluster.workers("b")
    a.send_signal(signal.SIGSTOP)
    wait_until(lambda: (project / "log").read_text() == "a\nb\n")
    a.send_signal(signal.SIGCONT)
    read_until(process, b"is lost: nothing was heard of it for 5s")
    assert next(line for line in process.stdout if not line.startswith(b"... ")) == b"a joins with 1 slot\n"
    project.write("go")
    task = project.finish(process).only
    assert (task["verdict"], task["worker"], task["attempts"], project.log()) == ("pass", "b", 2, ["a", "b"])


def test_a_dead_scheduler_leaves_a_run_that_resumes(project, cluster):
    cluster.workers("a", "b")
    process = project.start_run("-a", "n=1..6", "--", "echo {n} >>log; [ {n} -lt 4 ] || [ -e go ] || sleep 999")
    project.wait_for("sleep", 2)
    wait_until(lambda: [task.why for task in covey.status().tasks] == ["", "", "waits for 1 cpu (0 free)"])
    cluster.scheduler.kill()
    outcome = project.finish(process)
    assert outcome.status == 3, outcome
    assert "lost the Dask scheduler" in outcome.err, outcome
    assert [*outcome.verdicts.values()] == ["pass"] * 3 + ["cancelled"] * 3
    lost = [task["lost_attempts"] for task in outcome.tasks]
    assert (lost[:3], sorted(lost[3:])) == ([0, 0, 0], [0, 1, 1])
    wait_until(lambda: not project.processes("sleep"), 30)
    project.log()
    project.write("go")
    cluster.start_scheduler()  # with the same certificate and port, so the workers find it again
    assert project.run("--resume").status == 0
    assert sorted(project.log()) == ["4", "5", "6"]
    wait_until(
        lambda: project.covey("check", "--on", cluster.join).out.endswith("2 of 2 workers ready, with 2 slots\n")
    )
    cluster.scheduler.terminate()
    assert [worker.wait(30) for worker in cluster.processes[1:3]] == [0, 0]


def test_a_worker_is_set_aside_only_if_its_errors_are_its_own(project, cluster):
    cluster.workers("a", "b")
    outcome = project.run("-a", "n=1..60", "--", "[ $WORKER = b ] || [ {n} -lt 9 ] || no-such-program; sleep 0.03")
    assert outcome.status == 0, outcome
    assert re.search(r"warning: a is set aside: \d+ errors in a row", outcome.out), outcome
    outcome = project.run("-a", "n=1..60", "--", "no-such-program {n}")
    assert {*outcome.verdicts.values()} == {"error"}
    assert "set aside" not in outcome.out


def test_preflight_compares_hosts_and_leaves_out_the_unfit(project, cluster):
    for name, version in {"a": 1, "b": 2, "c": 1, "d": None}.items():
        if version:
            project.write(f"../bin-{name}/mycc", f"#!/bin/sh\necho mycc {version}.0\n", executable=True)
        cluster.workers(name, PATH=f"{project.folder.parent}/bin-{name}:{os.environ['PATH']}")
    project.suite("""
        axes = { n.range = [1, 40], cc = ["mycc"] }
        checks.library = 'test "$WORKER" != c || { echo libfoo is missing; false; }'
        checks.elsewhere = { run = "false", labels = { os = "plan9" } }
        tasks.build = { run = "{cc} {n}; sleep 0.05", tools = ["{cc}"] }
    """)
    outcome = project.covey("check", "--on", cluster.join)
    rows = [" ".join(line.split()) for line in outcome.out.splitlines()]
    assert outcome.status == 1, outcome
    assert "* tool mycc MISSING * mycc 1.0 * mycc 2.0" in rows, outcome
    assert rows[-3:] == [
        "c is left out: the check library failed: exit status 1: libfoo is missing",
        "d lacks mycc",
        "2 of 4 workers ready, with 2 slots",
    ]
    outcome = project.run()
    assert outcome.status == 0
    assert workers_of(outcome) == {"a", "b"}
    assert all(f"warning: {text}" in outcome.out for text in ("c is left out", "d lacks mycc", "mycc differs between"))


def test_the_cache_knows_each_workers_own_tools(project, cluster):
    for name, status in {"a": 0, "b": 1}.items():
        project.write(f"../bin-{name}/mycc", f"#!/bin/sh\nexit {status}\n", executable=True)
        cluster.workers(
            name, options=["--label", name], PATH=f"{project.folder.parent}/bin-{name}:{os.environ['PATH']}"
        )
    project.suite('tasks.t = { run = ["mycc"], cache = true }')
    assert [project.run("--only", "a").only["cached"] for _ in range(2)] == [False, True]
    assert project.run("--only", "b").only["verdict"] == "fail"
    project.write("../bin-a/mycc", "#!/bin/sh\nexit 2\n")
    assert project.run("--only", "a").only["verdict"] == "fail"


def test_each_content_travels_once_to_each_worker_until_it_is_cleaned(project, cluster):
    cluster.workers("a", "b")
    project.write("data/1", data := os.urandom(3 << 20))
    project.write("data/2", data)
    suite = covey.Suite().axis("n", range(8)).task("t", run="cmp data/1 data/2; sleep 0.2; : {n}", inputs="data")

    def moved(**options):
        events = []
        assert covey.run(suite, on=cluster.join, on_event=events.append, **options).ok
        return max((event.done for event in events if isinstance(event, covey.FilesMoved)), default=0)

    assert [moved(), moved(ship=True), moved(ship=True)] == [0, 2 * len(data), 0]
    outcome = project.covey("clean", "--on", cluster.join)
    assert outcome.out == "a: 3 MiB freed\nb: 3 MiB freed\nRemoved shipped files from 2 workers; 6 MiB freed\n"
    assert moved(ship=True) == 2 * len(data)


def test_stock_workers_serve_and_add_nothing_to_the_environment(project, cluster):
    dask = [sys.executable, "-m", "dask"]
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    file = project.folder.parent / "scheduler.json"
    cluster.spawn([*dask, "scheduler", "--port", "0", "--scheduler-file", file, *quiet])
    cluster.spawn([*dask, "worker", "--scheduler-file", file, "--nthreads", "3", *quiet], MKL_NUM_THREADS="1")
    address = wait_until(lambda: file.exists() and file.read_text().endswith("}") and json.loads(file.read_text()))
    for on in (file, address["address"]):
        project.run_options = ["--on", on]
        assert project.task('run = ["env", "-0"]').status == 0
        assert covey.open_run().slots == 3
    seen = {entry.partition(b"=")[0].decode() for entry in project.stdout("t").split(b"\0") if entry}
    assert seen - {*os.environ, "COVEY_METRICS"} == {"MKL_NUM_THREADS"} - {*os.environ}


def test_the_api_takes_a_client_and_leaves_it_working(project):
    require_modules("distributed")
    script = """
import covey, distributed
if __name__ == "__main__":
    options = {"dashboard_address": "127.0.0.1:0", "host": "127.0.0.1", "security": True}
    with distributed.Client(n_workers=2, threads_per_worker=1, **options) as client:
        run = covey.run(covey.Suite().axis("n", range(20)).task("t", run="sleep 0.05; : {n}"), on=client)
        print(run.ok, len({result.worker for result in run.results()}), client.submit(abs, -1).result())
        print([host.ok for host in covey.check(on=client)], distributed.get_client() is client)
"""
    output = subprocess.check_output([sys.executable, project.write("main.py", script)], timeout=120)
    assert output == b"True 2 1\n[True, True, True] True\n"
    wait_until(lambda: not project.processes())


def test_a_worker_with_another_covey_is_left_out(project, cluster):
    project.write("../old/sitecustomize.py", "import covey.version; covey.version.__version__ = '0.0.1'")
    cluster.workers("a", PYTHONPATH=str(project.folder.parent / "old"))
    outcome = project.run("--wait", "0", "--", "true")
    assert outcome.only["verdict"] == "error"
    assert "is left out: it has covey 0.0.1" in outcome.only["reason"]


@pytest.mark.parametrize(
    ("options", "verdict", "log"),
    [
        ("restarts = 1", "pass", ["0:0:a", "0:1:a", "1:0:b", "1:1:c"]),
        ("recover = 'member'", "pass", ["0:0:a", "1:0:b", "1:1:c"]),
        ("restarts = 0", "error", ["0:0:a", "1:0:b"]),
    ],
)
def test_a_gang_outlives_a_members_worker(project, cluster, options, verdict, log):
    cluster.workers("a")
    process = project.suite(f"""
        tasks.welcome = {{ run = "touch spare-is-in", labels.group = "spare" }}
        [tasks.t]
        gang = {{ size = 2, {options} }}
        run = '''
        echo {{gang.rank}}:$COVEY_RESTART:$WORKER >>log
        case $WORKER in a) until [ -e done ]; do sleep 0.05; done ;; b) sleep 999 ;; c) sleep 0.5; touch done ;; esac
        '''
    """).start_run()
    read_until(process, b"the run has room for 1")
    (b,) = cluster.workers("b")
    cluster.task_on("b")
    cluster.workers("c", options=["--label", "spare"])
    wait_until((project / "spare-is-in").exists)
    b.kill()
    task = project.finish(process).entries["t"]
    assert (task["verdict"], sorted(project.log())) == (verdict, log)
    assert verdict == "pass" or task["reason"].startswith("rank 1: the worker b is lost")


def test_a_worker_under_a_launcher_keeps_its_rank_from_tasks(project, cluster):
    cluster.workers("a", launcher=mpiexec(1), SLURM_PROCID="3")
    script = f'{sys.executable} -c "from mpi4py import MPI"; echo "${{PMI_RANK-none}} ${{SLURM_PROCID-none}}"'
    assert project.run("--", script).status == 0
    assert project.stdout("cmd") == b"none none\n"


def test_other_versions_of_dasks_own_libraries_get_no_warning(project, cluster, monkeypatch):
    cluster.workers("a")
    project.write("site/toolz-0.0.1.dist-info/METADATA", "Name: toolz\nVersion: 0.0.1\n")
    monkeypatch.setenv("PYTHONPATH", str(project / "site"), prepend=os.pathsep)
    assert project.run("--", "true").err == ""
    monkeypatch.setenv("COVEY_DEBUG", "1")
    assert "VersionMismatchWarning" in project.run("--", "true").err
