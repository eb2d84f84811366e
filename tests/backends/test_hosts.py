"""Hosts that share a network and nothing else."""

import shutil

import pytest
from support import REPOSITORY, read_until, require, wait_until
from support.clusters import Cluster, Network

pytestmark = pytest.mark.slow


def test_the_compilers_example_survives_a_killed_worker_and_a_cut_one(project):
    require("gcc", "clang", "tcc")
    shutil.copytree(REPOSITORY / "examples/compilers", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".covey"))
    local = project.run("-s", "opt=all", "--timeout", "2m")
    # On two hosts, gcc hangs until the test has killed one and cut off the other, so that both have a task to lose.
    script = f'#!/bin/sh\n[ ! -e {project.folder.parent}/hang ] || sleep 999\nexec {shutil.which("gcc")} "$@"\n'
    slow = project.write("../slow/gcc", script, executable=True).parent
    hang = project.write("../hang")

    with (
        Network("head", "a", "b", "c") as network,
        Cluster(project, network.on("head"), ["--host", network.addresses["head"]]) as cluster,
    ):
        workers = {}
        for name in "abc":
            path = {} if name == "c" else {"PATH": f"{slow}:/usr/bin:/bin:/usr/sbin:/sbin"}
            (workers[name],) = cluster.workers(name, launcher=network.on(name, project.folder), **path)
        project.launcher = network.on("head")
        process = project.start_run("-s", "opt=all", "--timeout", "2m")
        cluster.task_on("a")
        cut_task = cluster.task_on("b")
        workers["a"].kill()
        network.cut_off("b")
        assert b"nothing was heard of it for 20s" in read_until(process, b"b is lost")
        assert not cut_task.is_running()
        remote = project.finish(process)
        assert remote.verdicts == local.verdicts
        assert len(local.verdicts) == 75
        assert remote.status == 0
        assert {task["worker"] for task in remote.tasks if task["lost_attempts"]} == {"c"}
        # Short tasks that were prefetched behind the two count as lost too.
        assert sum(task["lost_attempts"] for task in remote.tasks) >= 2

        hang.unlink()
        network.reconnect("b")

        def check_once_both_are_in():
            out = project.covey("check", "--on", cluster.join, launcher=project.launcher).out
            return "2 of 2 workers" in out and out

        table = wait_until(check_once_both_are_in, seconds=120)
        assert "files in place shipped" in " ".join(table.split())
        # The host that came back serves again, and files pass between hosts that share none.
        build = 'tasks.build = { run = "echo $WORKER >{out}/f", labels = { host = "b" } }'
        use = 'tasks.use = { run = "cat {needs.build}/f; cat covey.toml", labels = { host = "c" } }'
        outcome = project.suite(f"{build}\n{use}").run()
        assert project.stdout("use") == b"b\n" + (project / "covey.toml").read_bytes()
        assert "it missed covey.toml" in outcome.entries["use"]["notes"][0]


def test_a_build_goes_to_the_worker_that_has_its_work_folder(project):
    project.suite('tasks.t.run = "echo $WORKER >>{work}/built; cat {work}/built"')
    with Cluster(project) as cluster:
        for name in "ab":
            cluster.workers(name, options=["--label", name])
        for name in "ab":
            project.covey("clean", "--work", "--on", cluster.join)
            project.run("--ship", "--only", name)
            project.run("--ship")
            assert project.stdout("t").decode().split() == [name, name]
