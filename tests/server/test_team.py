"""Notifications, quotas, `covey logout`, and the recipes for cron and systemd."""

import configparser
import json
import os
import re
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from support import REPOSITORY, missing, require, require_modules, wait_until
from support.repositories import Repository
from support.servers import Served

pytestmark = pytest.mark.slow

RECIPES = REPOSITORY / "examples/server"
PROGRAMS = Path(sys.executable).parent


class Webhook(HTTPServer):
    """A receiver for Apprise's json:// messages, which refuses them while `status` is an error."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), WebhookHandler)
        self.status = 200
        self.messages = []


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.status == 200:
            self.server.messages.append(message)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def webhook():
    with Webhook() as receiver:
        thread = threading.Thread(target=receiver.serve_forever)
        thread.start()
        yield receiver
        receiver.shutdown()
        thread.join()


@pytest.fixture
def notifying(project, monkeypatch, webhook):
    require_modules("apprise")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    file = project.write("../destinations.toml", f'team = "json://127.0.0.1:{webhook.server_port}/secret"')
    with Served(project, monkeypatch, "--trust-users", "--destinations", file) as server:
        yield server


def notification(server, number, *states):
    def settled():
        (found,) = server.connect().open_run(number).notifications
        return found.state in states and found

    return wait_until(settled)


def test_a_run_tells_of_its_end_or_only_of_what_is_newly_red(project, notifying, webhook):
    def run(fails, *options):
        project.suite(f"axes.n = ['a', '@everyone']\ntasks.t.run = 'case {{n}} in {fails}) false; esac'")
        number = project.run("--name", "nightly", "--notify", "team", *options).tasks[0]["run"]
        return notification(notifying, number, "sent", "not needed").state

    assert run("none") == "sent"
    assert [run(fails, "--notify-on", "newly-red") for fails in ("a", "a", "*", "none")] == ["sent", "not needed"] * 2
    first, _, last = webhook.messages
    assert (first["title"], first["type"]) == ("covey: run 1 nightly of owner passed", "success")
    assert last["message"].splitlines()[1:] == [
        "Newly red since run 3:",
        "- t[n=@\u200beveryone]: exit status 1",
        "Still red: 1; fixed: 0",
        f"{notifying.url}/runs/4",
    ]


def test_news_is_what_the_destination_has_not_heard(project, notifying):
    def state(*options):
        number = project.run("--notify", "team", "--notify-on", "newly-red", *options).tasks[0]["run"]
        return notification(notifying, number, "sent", "not needed").state

    project.suite("tasks.t.run = 'true'")
    assert state() == "not needed"
    project.suite("tasks.t.run = 'false'").run()
    assert (state(), state("--failed")) == ("sent", "not needed")
    project.suite("tasks.t.run = 'sleep 99'")
    stopped = notifying.detach("--notify", "team", "--notify-on", "newly-red")
    notifying.connect().stop(stopped)
    assert notification(notifying, stopped, "sent")
    project.suite("tasks.t.run = 'false'")
    assert state() == "not needed"


def test_a_failed_delivery_is_shown_and_tried_again_after_a_restart(project, notifying, webhook):
    webhook.status = 500
    project.run("--notify", "team", "--", "true")
    assert "500" in notification(notifying, 1, "retrying").problem
    notifying.kill()
    notifying.start()
    shown = project.covey("status", "1").out + notifying.http("admin").get("/metrics").text
    assert re.search(r"notifying team: retrying after \d attempt.*covey_notifications_undelivered 1", shown, re.DOTALL)
    assert "secret" not in shown + notifying.log.read_text()
    webhook.status = 200
    assert notification(notifying, 1, "sent").problem == ""
    assert len(webhook.messages) == 1


def test_only_the_admins_destinations_can_be_notified(project, notifying):
    assert "did you mean 'team'" in project.run("--notify", "teem", "--", "true").err
    parts = dict.fromkeys(("suite", "files", "names"), "0" * 64)
    answer = notifying.http().post("/api/v1/runs", json={"key": "12345678", "parts": parts, "notify": ["json://x"]})
    assert "the server has no such destination" in answer.json()["error"]
    assert "is for a run on a server" in project.refusal("run", "--notify", "team", "--", "true")
    project.write("bad.toml", 'team = "slak://password"')
    refusal = project.refusal("serve", "--state", "other", "--destinations", "bad.toml")
    assert refusal.startswith("bad.toml: team is not one URL that Apprise knows")


def test_a_quota_stops_its_users_runs_and_uploads_until_they_make_room(project, monkeypatch):
    with Served(project, monkeypatch, "--trust-users", "--quota", "5M") as server:
        large = "head -c 6000000 /dev/urandom >{out}/f; head -c 1500000 /dev/urandom; head -c 1500000 /dev/urandom >&2"
        project.suite(f"tasks.large.run = '{large}'\ntasks.long = {{ run = 'sleep 30', needs = 'large' }}")
        assert "on the server, and a quota of 5" in project.run().out
        assert "remove runs with `covey rm" in project.run("--", "true").err
        assert server.act_as("reader").run("--", "true").status == 0
        assert re.search(r"owner +[5-9]\.\d+ M", project.covey("user", "list", "--state", server.state).out)
        assert server.act_as("owner").covey("rm", "1").status == 0
        assert sum(path.stat().st_size for path in server.files_of("owner").parent.glob("store.*")) < 500_000
        assert project.run("--", "true").status == 0

        project.write("input", os.urandom(6_000_000))
        assert "quota of 5" in project.run("--input", "input", "--", "true").err
        assert project.run("--", "true").status == 0
        project.covey("user", "quota", "owner", "1G", "--state", server.state)
        assert project.run("--input", "input", "--", "true").status == 0
        assert " of 1" in project.covey("user", "list", "--state", server.state).out


def test_logout_forgets_the_token(project, server, monkeypatch):
    monkeypatch.delenv("COVEY_TOKEN")
    assert project.covey("login", server.url, input=server.tokens["owner"].encode()).status == 0
    assert project.covey("logout").out == f"Logged out of {server.url}\n"
    assert server.tokens["owner"] not in Path(os.environ["XDG_CONFIG_HOME"], "covey/logins.json").read_text()
    assert "covey login" in project.covey("runs").err
    assert "not logged in" in project.refusal("logout")


def test_the_nightly_recipe_runs_from_cron(project, notifying, webhook):
    require("cron", "unshare", "mount")
    if os.geteuid():
        missing("root, to start cron")
    Repository(project).commit({"covey.toml": "tasks.t.run = 'false'"})
    folder = project.folder.parent
    subprocess.run(["git", "clone", "--quiet", project.folder, folder / "checkout"], check=True)
    home = {name: str(folder / "home") for name in ("HOME", "XDG_CONFIG_HOME")}
    project.covey("login", notifying.url, env=os.environ | home)
    table = (RECIPES / "crontab").read_text().replace("17 2 * * *", "@reboot")
    for old, new in {
        "/opt/covey/bin": PROGRAMS,
        "/opt/nightly/nightly.sh": RECIPES / "nightly.sh",
        "/opt/nightly": folder,
        "https://covey.example": notifying.url,
    }.items():
        table = table.replace(old, str(new))
    project.write("../crontabs/root", "".join(f"{name}={value}\n" for name, value in home.items()) + table).chmod(0o600)
    # In namespaces of its own, cron sees this table alone, and ends with all that it has started.
    script = """
        mount --bind "$0" /var/spool/cron/crontabs; mount -t tmpfs none /run; mount -t tmpfs none /etc/cron.d
        mount --bind /dev/null /etc/crontab; exec cron -f
    """
    namespaces = ["unshare", "--mount", "--pid", "--kill-child"]
    with subprocess.Popen([*namespaces, "sh", "-ec", script, folder / "crontabs"]) as cron:
        try:
            (message,) = wait_until(lambda: webhook.messages)
        finally:
            cron.kill()
    assert message["title"] == "covey: run 1 nightly of owner failed"


def test_the_systemd_unit_is_valid_and_its_command_serves_until_a_term(project):
    require("systemd-analyze")
    text = (RECIPES / "covey.service").read_text().replace("/opt/covey/bin", str(PROGRAMS))
    checked = subprocess.run(["systemd-analyze", "verify", project.write("covey.service", text)], capture_output=True)
    assert (checked.returncode, b"covey.service" in checked.stderr) == (0, False), checked.stderr
    unit = configparser.ConfigParser()
    unit.read_string(text.replace("/var/lib/covey", str(project / "state")).replace("8470", "0"))
    (project / "state").mkdir(0o700)
    words = shlex.split(unit["Service"]["ExecStart"])
    with subprocess.Popen(words, env={"PATH": os.defpath}, cwd="/", stdout=subprocess.PIPE) as server:
        assert server.stdout.readline().startswith(b"Serving at")
        server.terminate()
        assert server.wait() == int(unit["Service"]["SuccessExitStatus"])
