"""A real `covey serve` for a test, with users."""

import contextlib
import copy
import os
import re
import shutil
import subprocess
import time

import httpx
import psutil
import pytest

import covey
from covey.server.accounts import Accounts
from covey.server.state import ServerState
from support import COVEY, REPOSITORY, cmdline, isolated_project, missing, require, require_modules, wait_until
from support.boards import free_port


@contextlib.contextmanager
def shared_server(tmp_path_factory, *options, **variables):
    """Yields a server for a fixture that outlasts one test. Each test takes it through `Served.lent_to`."""
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        isolated_project(tmp_path_factory.mktemp("server"), monkeypatch) as project,
    ):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with Served(project, monkeypatch, *options) as server:
            yield server


class Served:
    """A server that the project's commands and runs go to, as `owner` unless `act_as` names another user."""

    def __init__(self, project, monkeypatch, *options, users=("owner", "reader", "full", "stranger")):
        require_modules("litestar", "uvicorn", "jinja2", "prometheus_client")
        self.project = project
        self.monkeypatch = monkeypatch
        self.options = options
        self.state = project.folder.parent / "server"
        self.log = project.folder.parent / "server.log"
        self.port = 0
        self.process = None
        self.accounts = Accounts(ServerState(str(self.state), create=True).catalogue)
        self.tokens = {name: self.accounts.add(name, name == "admin") for name in (*users, "admin")}

    def __enter__(self):
        self.start()
        self._point_project_here()
        return self

    def __exit__(self, *_):
        self.stop()
        self._wait_for_jobs()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    @contextlib.contextmanager
    def lent_to(self, project, monkeypatch):
        """Yields this server as one test's own: with new users of the same names, who have no runs, files or cache.

        Afterwards it stops all runs, and fails if any process but the server, or a scratch folder, is left.
        """
        for user in self.accounts.users():
            self.accounts.remove(user.name)
        server = copy.copy(self)
        server.project = project
        server.monkeypatch = monkeypatch
        server.tokens = {name: self.accounts.add(name, name == "admin") for name in self.tokens}
        server._point_project_here()
        with monkeypatch.context() as patches:  # the project's own last check would take the server for a leftover
            patches.setattr(project, "mark", self.project.mark)
            patches.setenv("TEST_MARK", self.project.mark)
            yield server
            server._end_test()

    def _point_project_here(self):
        self.project.run_options = ["--on", self.url]
        self.project.server_url = self.url
        self.act_as("owner")

    def _end_test(self):
        with self.http("admin") as admin:

            def stop_runs():
                runs = admin.get("/api/v1/runs").json()
                running = [run["number"] for run in runs if run["summary"]["state"] == "running"]
                for number in running:
                    admin.post(f"/api/v1/runs/{number}/stop", json={"at_once": True})
                return not running

            wait_until(stop_runs)
        self._wait_for_jobs()
        leftovers = [each for each in self.project.processes() if each.pid != self.process.pid]
        commands = [cmdline(each) for each in leftovers]
        for each in leftovers:
            with contextlib.suppress(psutil.Error):
                each.kill()
        assert not commands
        assert not [*self.log.parent.glob("tmp/covey-*")]
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def _wait_for_jobs(self):
        deadline = time.monotonic() + 10
        while self.own_processes() and time.monotonic() < deadline:
            time.sleep(0.05)

    def files_of(self, user):
        """Returns the folder of a user's uploaded and kept files."""
        return self.state / f"users/{self.accounts.named(user).id}/files"

    def own_processes(self):
        return [each for each in self.project.processes() if "covey.server.jobs" in " ".join(cmdline(each))]

    def start(self):
        command = [*COVEY, "serve", "--state", self.state, "--port", str(self.port), *self.options]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd="/", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
            )
        found = re.match(r"Serving at (\S+:(\d+))", self.process.stdout.readline().decode())
        assert found, self.log.read_text()
        self.url, self.port = found.groups()

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=30)

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def act_as(self, user):
        self.monkeypatch.setenv("COVEY_TOKEN", self.tokens[user])
        return self.project

    def connect(self, user="owner"):
        return covey.connect(self.url, token=self.tokens[user])

    def http(self, user="owner", **options):
        headers = {"Authorization": f"Bearer {self.tokens[user]}"} if user else {}
        options.setdefault("verify", self.url.startswith("https:"))  # loading the system's certificates is slow
        return httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=60, **options)

    def detach(self, *arguments, user="owner"):
        """Submits a run with `covey run --detach`, and returns its number."""
        environment = os.environ | {"COVEY_TOKEN": self.tokens[user]}
        outcome = self.project.covey("run", "--on", self.url, "--detach", *arguments, env=environment)
        assert outcome.status == 0, outcome
        return int(outcome.out.splitlines()[-1])


def write_certificate(folder):
    """Writes cert.pem and key.pem for loopback, and returns their paths."""
    require("openssl")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    subprocess.run(
        [*request.split(), "-subj", "/CN=covey", "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True
    )
    return folder / "cert.pem", folder / "key.pem"


@contextlib.contextmanager
def nginx_before(server):
    """Yields the URL of an nginx with the example's settings, but for ports and paths."""
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin") or missing("the program nginx")
    folder = server.project.folder.parent
    write_certificate(folder)
    port = free_port()
    example = (REPOSITORY / "examples/server/nginx.conf").read_text()
    own = (
        example.replace("443", f"127.0.0.1:{port}")
        .replace("1:8470", f"1:{server.port}")
        .replace("/etc/covey", str(folder))
    )
    paths = "".join(f"{kind}_temp_path nginx-temp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{main}\nhttp {{ access_log off; {paths}\n{own}}}")
    with subprocess.Popen([nginx, "-p", folder, "-e", "stderr", "-c", "nginx.conf"]) as process:
        try:
            wait_until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
            yield f"https://127.0.0.1:{port}"
        finally:
            process.terminate()
