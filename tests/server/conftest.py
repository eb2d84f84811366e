import pytest
from support.clock import fake_clock
from support.stand_in_jobs import SimulatedServer


@pytest.fixture
def clock(monkeypatch):
    with fake_clock(monkeypatch) as clock:
        yield clock


@pytest.fixture
def simulated(tmp_path, clock, monkeypatch):
    """A server in fake time. The test fails if a job outlives it."""
    server = SimulatedServer(tmp_path / "state", clock, monkeypatch)
    yield server
    server.stop()
    assert all(job.has_ended for job in server.jobs)
