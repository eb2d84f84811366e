import pytest
from hypothesis import HealthCheck, settings
from support import isolated_project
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
    with isolated_project(tmp_path, monkeypatch) as project:
        yield project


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
