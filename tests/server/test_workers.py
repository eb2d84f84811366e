"""The server's leases and its list of workers, in fake time."""

import pytest

from covey.model.device import DeviceStatus
from covey.protocol import http
from covey.server import job_protocol as j
from covey.server.errors import Conflict, Forbidden, NotFound

RIG = http.DeviceQuery(keys=["rig"])


@pytest.fixture
def leases(simulated):
    return simulated.operations.leases


@pytest.fixture
def lease(simulated, clock, leases):
    """The id of the owner's lease, which holds a device."""
    info = clock.call(leases.add, simulated.owner, RIG)
    simulated.job.send(j.LeaseUpdated(http.LeaseInfo(state="held", device="rig-1")))
    return info.id


def test_a_renewal_tells_what_the_job_has_said(simulated, leases, lease):
    assert leases.renew(simulated.owner, lease) == http.LeaseInfo(lease, "held", "rig-1")


def test_a_lease_ends_thirty_seconds_after_its_last_renewal(simulated, clock, leases, lease):
    for _ in range(5):
        clock.advance(29)
        leases.renew(simulated.owner, lease)
    clock.advance(29.9)
    assert not simulated.job.has_ended
    clock.advance(1.2)
    assert simulated.job.has_ended
    with pytest.raises(NotFound, match="it may have run out"):
        leases.renew(simulated.owner, lease)


def test_a_release_returns_once_the_job_has_ended(simulated, clock, leases, lease):
    clock.run(leases.release(simulated.owner, lease))
    assert simulated.job.has_ended


def test_only_its_user_renews_a_lease(simulated, leases, lease):
    with pytest.raises(NotFound):
        leases.renew(simulated.admin, lease)


@pytest.mark.parametrize(("status", "state"), [(400, "refused"), (500, "over")])
def test_a_lease_whose_job_fails_says_why(simulated, leases, lease, status, state):
    simulated.job.send(j.JobFailed("no such device", status))
    info = leases.renew(simulated.owner, lease)
    assert (info.state, info.note) == (state, "no such device")


def test_a_revoked_lease_holds_its_device_until_its_user_lets_go(simulated, clock, leases, lease):
    revocation = clock.start(leases.revoke(simulated.admin, "rig"))
    clock.advance(10)
    assert leases.renew(simulated.owner, lease).note == "the lease was revoked"
    assert not revocation.done()
    assert not simulated.job.has_ended
    clock.run(leases.release(simulated.owner, lease))
    assert [(each.name, each.holder) for each in clock.run(revocation)] == [("rig-1", "owner")]


def test_renewals_do_not_keep_a_revoked_lease(simulated, clock, leases, lease):
    revocation = clock.start(leases.revoke(simulated.admin, "rig-1"))
    clock.advance(25)
    leases.renew(simulated.owner, lease)
    clock.advance(7)
    assert revocation.done()
    assert simulated.job.has_ended


def test_another_user_cannot_revoke_a_lease(simulated, clock, leases, lease):
    with pytest.raises(Forbidden, match="only they or an admin"):
        clock.run(leases.revoke(simulated.other, "rig"))


def test_a_user_has_at_most_twenty_live_leases(simulated, clock, leases):
    for _ in range(20):
        clock.call(leases.add, simulated.owner, RIG)
    with pytest.raises(Conflict, match="may have 20 leases"):
        clock.call(leases.add, simulated.owner, RIG)
    simulated.job.send(j.JobFailed("no such device", 400))
    assert clock.call(leases.add, simulated.owner, RIG).state == "coming"


def answer_survey(simulated, device):
    found = http.WorkerList([], [DeviceStatus(device, "rig", "command", "free")])
    simulated.job.send(j.InspectWorkersReply(found))
    return found


@pytest.fixture
def first_survey(simulated, clock):
    survey = clock.start(simulated.operations.workers.survey())
    answer_survey(simulated, "first")
    return survey.result()


def test_a_list_of_workers_serves_for_ten_seconds(simulated, clock, first_survey):
    clock.advance(9)
    assert clock.start(simulated.operations.workers.survey()).result() == first_survey
    assert len(simulated.jobs) == 1


def test_a_stale_list_of_workers_is_served_while_the_next_is_made(simulated, clock, first_survey):
    clock.advance(10)
    assert clock.start(simulated.operations.workers.survey()).result() == first_survey
    second = answer_survey(simulated, "second")
    assert clock.run(simulated.operations.workers.survey()) == second


def test_a_request_for_a_fresh_list_waits_for_a_new_one(simulated, clock, first_survey):
    survey = clock.start(simulated.operations.workers.survey(fresh=True))
    second = answer_survey(simulated, "second")
    assert survey.result() == second
