import os
import uuid

import pytest
from hypothesis import HealthCheck, settings
from support import Project
from support.browser import chromium_page
from support.clusters import Cluster
from support.servers import Served

settings.register_profile(
    "covey", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("covey")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty folder to run covey in. The test fails if it leaves a process or a scratch folder."""
    folder, scratch = tmp_path.resolve() / "project", tmp_path.resolve() / "tmp"
    folder.mkdir()
    scratch.mkdir()
    monkeypatch.chdir(folder)
    for name in ("COVEY_STATE", "COVEY_LABELS", "COVEY_DEVICES", "COVEY_WORKER_DIR", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("COVEY_LOCK_DIR", str(tmp_path / "devices"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("COVEY_TOKEN", raising=False)
    monkeypatch.setenv("TEST_MARK", uuid.uuid4().hex)
    project = Project(folder, os.environ["TEST_MARK"])
    yield project
    assert not project.kill_leftovers()
    assert not [name for name in os.listdir(scratch) if name.startswith("covey-")]


@pytest.fixture(params=["native", "portable"])
def either_system(request, monkeypatch):
    """Runs a test with both ways of tracking processes."""
    if request.param == "portable":
        monkeypatch.setenv("COVEY_PORTABLE", "1")


@pytest.fixture
def cluster(project):
    """A scheduler from `covey scheduler`, to which the test adds workers."""
    with Cluster(project) as cluster:
        yield cluster


@pytest.fixture
def server(project, monkeypatch):
    """A server with two slots, which all its users may use."""
    with Served(project, monkeypatch, "-j2", "--trust-users") as served:
        yield served


@pytest.fixture
def page(project):
    with chromium_page() as page:
        yield page
