"""A server's devices, which runs share and users lease."""

import pytest
from support import wait_until
from support.boards import declaration
from support.servers import Served, shared_server

import covey

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    devices = tmp_path_factory.mktemp("devices") / "devices.toml"
    devices.write_text(declaration("rig", kind="command"))
    with shared_server(tmp_path_factory, "-j2", "--trust-users", "--devices", devices) as server:
        yield server


@pytest.fixture
def server(module_server, project, monkeypatch):
    with module_server.lent_to(project, monkeypatch) as server:
        yield server


@pytest.fixture
def holder(project, server):
    """The process of the owner's `covey lease`, which holds the device."""
    process = project.start("lease", "rig", "--", "sleep 999; true")
    (command,) = project.wait_for("sleep")
    yield process
    if process.poll() is None:
        command.kill()
        project.finish(process)


def test_a_leases_command_gets_the_device_and_leaves_nothing_running(project, server):
    assert project.covey("lease", "rig", "--", "echo {device.name} $COVEY_DEVICE_NAME; sleep 999 &").out == "rig rig\n"


def test_a_lease_of_an_unknown_key_suggests_one(project, server):
    assert "did you mean 'rig'" in project.refusal("lease", "rog", "--", "true")


def test_the_list_of_devices_names_the_holder(project, holder):
    assert "a lease of owner's" in project.covey("devices").out


def test_another_user_cannot_revoke_a_lease(server, holder):
    assert "only they or an admin" in server.act_as("full").refusal("lease", "--revoke", "rig")


def test_a_lease_of_a_held_device_gives_up_after_its_wait(server, holder):
    assert "came free within" in server.act_as("full").covey("lease", "rig", "--wait", "0.2", "--", "true").err


def test_an_admin_revokes_a_lease(project, server, holder):
    assert server.act_as("admin").covey("lease", "--revoke", "rig").out == "Took rig from owner\n"
    assert "was revoked" in project.finish(holder).err


def test_runs_wait_for_a_lease_and_then_take_turns(project, server, holder):
    alone = f"mkdir {project / 'busy'}; sleep 0.05; rmdir {project / 'busy'}; : {{n}}"
    suite = covey.Suite().axis("n", range(5)).task("t", run=alone, device="rig", where="host")
    runs = {user: server.connect(user).submit(suite) for user in ("reader", "full")}
    wait_until(lambda: len(server.http().post("/api/v1/devices", json={}).json()[0]["queue"]) == 2)
    assert not server.connect("full").open_run().counts
    server.act_as("admin").covey("lease", "--revoke", "rig")
    project.finish(holder)
    assert all(server.connect(user).watch(run).ok for user, run in runs.items())


def test_the_command_of_a_killed_lease_is_ended(project, monkeypatch):
    with Served(project, monkeypatch, "--trust-users"):  # its own, since the lease lasts for another 30 s
        holder = project.suite("devices.rig.kind = 'command'").start("lease", "rig", "--", "sleep 999; true")
        project.wait_for("sleep")
        holder.kill()
        project.finish(holder)
        assert not project.processes("sleep")
