"""The rate limit and the end of a sign-in, in fake time."""

import httpx
import pytest
from support import require_modules
from support.stand_in_jobs import DAY

from covey.server.job_protocol import ClusterUnreachable

RATE = 2
BURST = 10 * RATE


@pytest.fixture
def client(simulated, clock):
    """A client that calls the application directly, with no socket."""
    require_modules("litestar", "uvicorn", "jinja2", "prometheus_client")
    from covey.server.web.app import application

    simulated.config.limits.rate = RATE
    clock.skip(1 - clock.now % 1)  # from a whole second on, sums of half seconds are exact
    transport = httpx.ASGITransport(application(simulated.operations))
    client = httpx.AsyncClient(transport=transport, base_url="http://covey.test", trust_env=False)
    yield client
    clock.run(client.aclose())


@pytest.fixture
def ask(simulated, clock, client):
    def ask(user="owner"):
        headers = {"Authorization": f"Bearer {simulated.tokens[user]}"} if user else {}
        return clock.run(client.get("/api/v1/server", headers=headers))

    return ask


def count_admitted(ask, user="owner"):
    return sum(ask(user).status_code != 429 for _ in range(BURST + 5))


@pytest.mark.parametrize("user", ["owner", None])
def test_a_caller_may_make_the_requests_of_ten_seconds_at_once(clock, ask, user):
    assert count_admitted(ask, user) == BURST


def test_a_request_that_is_too_soon_is_told_when_to_try_again(ask):
    count_admitted(ask)
    answer = ask()
    assert (answer.status_code, answer.headers["retry-after"]) == (429, "1")
    assert answer.json() == {"error": "the server takes 2 requests a second from each user; slow down"}


@pytest.mark.parametrize(("idle", "admitted"), [(3, 3 * RATE), (1000, BURST)])
def test_idle_time_earns_requests_up_to_one_burst(clock, ask, idle, admitted):
    count_admitted(ask)
    clock.skip(idle)
    assert count_admitted(ask) == admitted


def test_one_users_requests_do_not_count_against_another(ask):
    count_admitted(ask)
    assert ask("other").status_code == 200


def test_a_request_without_a_token_is_told_to_give_one(ask):
    answer = ask(None)
    assert (answer.status_code, answer.headers["www-authenticate"]) == (401, "Bearer")
    assert answer.json() == {"error": "give a valid token, as `Authorization: Bearer TOKEN`"}


def test_a_sign_in_ends_after_thirty_days_even_if_the_browser_keeps_its_cookie(simulated, clock, client):
    cookie = clock.run(client.post("/login", data={"token": simulated.tokens["owner"]})).cookies["covey"]
    headers = {"Cookie": f"covey={cookie}"}
    clock.skip(30 * DAY - 1)
    assert clock.run(client.get("/", headers=headers)).status_code == 200
    clock.skip(2)
    assert clock.run(client.get("/", headers=headers)).headers["location"] == "/login?next=/"


def listed_runs(simulated, clock, client):
    return clock.run(client.get("/view/runs", headers={"Authorization": f"Bearer {simulated.tokens['owner']}"})).json()


def test_the_list_of_runs_offers_older_ones_only_if_there_are_any(simulated, clock, client):
    for _ in range(30):
        simulated.finished_run()
    assert not listed_runs(simulated, clock, client)["has_older"]
    simulated.finished_run()
    assert listed_runs(simulated, clock, client)["has_older"]


def test_the_list_of_runs_tells_of_a_lost_scheduler(simulated, clock, client):
    simulated.submit()
    simulated.job.send(ClusterUnreachable("the scheduler is gone"))
    ((_, heading),) = listed_runs(simulated, clock, client)["runs"]
    assert (heading["outcome"], heading["problem"]) == ("waiting", "the scheduler is gone")
