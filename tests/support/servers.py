"""A real `covey serve` for a test, with users."""

import os
import re
import subprocess
import time

import httpx

import covey
from covey.server.accounts import Accounts
from covey.server.state import State
from support import COVEY, cmdline, require_modules


class Served:
    """Commands and runs of the project go to it as `owner`, unless `act_as` names another."""

    def __init__(self, project, monkeypatch, *options, users=("owner", "reader", "full", "stranger")):
        require_modules("litestar", "uvicorn", "jinja2", "prometheus_client")
        self.project, self.monkeypatch, self.options = project, monkeypatch, options
        self.state, self.port, self.process = project.folder.parent / "server", 0, None
        self.accounts = Accounts(State(str(self.state), create=True).catalogue)
        self.tokens = {name: self.accounts.add(name, name == "admin") for name in (*users, "admin")}
        self.log = project.folder.parent / "server.log"

    def __enter__(self):
        self.start()
        self.project.run_options, self.project.server_url = ["--on", self.url], self.url
        self.act_as("owner")
        return self

    def __exit__(self, *_):
        self.stop()
        deadline = time.monotonic() + 10
        while self.own_processes() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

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
        return httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=60, **options)

    def detach(self, *arguments, user="owner"):
        """Returns the run's number."""
        environment = os.environ | {"COVEY_TOKEN": self.tokens[user]}
        outcome = self.project.covey("run", "--on", self.url, "--detach", *arguments, env=environment)
        assert outcome.status == 0, outcome
        return int(outcome.out.splitlines()[-1])
