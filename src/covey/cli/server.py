"""`covey serve`, `user` and `backup`, which work on a server's own folder."""

import os
from collections.abc import Callable
from typing import Any

import click

from covey.api.arguments import store_limits
from covey.api.options import worker_config
from covey.backends.spec import BACKENDS, backend_spec
from covey.cli import options
from covey.model.errors import InputError
from covey.model.text import count, size
from covey.model.worker import WorkerConfig
from covey.protocol.http import ServerLimits
from covey.reports.table import table
from covey.reports.text import PLAIN, printable
from covey.server.accounts import Accounts
from covey.server.state import ServerState, back_up
from covey.suite import scalars
from covey.suite.place import Place
from covey.system.extras import require_extra
from covey.system.signals import run_until_signalled
from covey.system.walk import disk_use
from covey.worker.host import declared_devices
from covey.worker.runtime import WorkerRuntime

_LIMITS = ServerLimits()
_state_option = click.option("--state", required=True, metavar="DIR", help="The server's folder.")


def _limit_option(name: str, default: int, help: str) -> Callable[[options.Function], options.Function]:
    def checked(_context: click.Context, _option: click.Parameter, given: int) -> int:
        return scalars.integer(given, Place(name), 1, 1 << 40)

    return click.option(name, default=default, callback=checked, metavar="N", help=f"{help} [default: {default}]")


@click.command("serve")
@_state_option
@click.option("--host", "address", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen.")
@click.option("--port", type=click.IntRange(0, 65535), default=8470, metavar="PORT", help="0 is any. [default: 8470]")
@click.option("--tls-cert", metavar="FILE", help="Serve HTTPS with this certificate.")
@click.option("--tls-key", metavar="FILE", help="Its key, if that is not in the same file.")
@click.option("--behind-proxy", is_flag=True, help="A proxy adds TLS, and sets X-Forwarded-For and -Proto.")
@click.option("--on", default="local", metavar="WHERE", help="local, ssh:HOSTS, or a Dask cluster. [default: local]")
@click.option("-j", "--jobs", type=int, metavar="N", help="Slots on each worker. [default: its cores]")
@options.resources
@click.option("--devices", metavar="FILE", help="A file with the [devices] of this host. [default: $COVEY_DEVICES]")
@click.option("--trust-users", is_flag=True, help="Let all users run on local slots, where they can read the state.")
@click.option("--isolate", is_flag=True, help="Run every task in a sandbox that shows it nothing of other users.")
@click.option("--destinations", metavar="FILE", help="A TOML file that names the Apprise URLs which runs may notify.")
@click.option("--max-upload", default="2G", show_default=True, metavar="SIZE", help="Of one run's files.")
@_limit_option("--max-tasks", _LIMITS.tasks, "Of one run.")
@_limit_option("--max-runs", _LIMITS.runs, "Unfinished runs of one user.")
@_limit_option("--max-rate", _LIMITS.rate, "Requests a second from one user.")
@click.option("--quota", metavar="SIZE", help="The disk of each user who has no quota of their own. [default: none]")
@_limit_option("--keep-runs", 1000, "Ended runs to keep for each user.")
@click.option("--keep-for", default="90d", show_default=True, metavar="TIME", help="How long an ended run is kept.")
def serve_command(state: str, on: str, devices: str | None, **given: Any) -> int:
    """Keep a team's runs, divide the workers among them, and show both in a browser, until it is stopped.

    Without --isolate, whoever may submit a run can do all that the workers' account can.

    \b
    Example:
      covey serve --state /srv/covey --on cluster/join.json
    """
    require_extra("server", "jinja2", "litestar", "prometheus_client", "uvicorn")
    from covey.server.housekeeping import RetentionPolicy
    from covey.server.job_protocol import ServerWorkers
    from covey.server.notifications import read_destinations
    from covey.server.operations import ServerConfig
    from covey.server.web.app import ListenConfig, serve

    workers_config = worker_config(given["jobs"], given["memory"], given["gpus"], given["scratch"])
    upload_bytes = scalars.size(given["max_upload"], Place("--max-upload"))
    limits = ServerLimits(upload_bytes, tasks=given["max_tasks"], runs=given["max_runs"], rate=given["max_rate"])
    keep_seconds = scalars.seconds(given["keep_for"], Place("--keep-for"))
    retention = RetentionPolicy(runs=given["keep_runs"], seconds=keep_seconds, limits=store_limits())
    workers_config.is_confined = given["isolate"]
    secrets = (state, on, given["tls_cert"], given["tls_key"], given["destinations"])
    workers_config.secrets = [os.fsencode(os.path.abspath(path)) for path in secrets if path]
    workers = ServerWorkers(_set_up_workers(on, workers_config, state, devices), workers_config)
    config = ServerConfig(workers, given["trust_users"], limits, retention)
    if given["quota"] is not None:
        config.quota = scalars.size(given["quota"], Place("--quota"))
    if given["destinations"] is not None:
        require_extra("server", "apprise")
        config.destinations = read_destinations(given["destinations"])
    listen = ListenConfig(given["address"], given["port"], given["tls_cert"], given["tls_key"], given["behind_proxy"])
    return run_until_signalled(serve(state, listen, config, lambda text: print(printable(text), flush=True)))


def _set_up_workers(on: str, config: WorkerConfig, state: str, devices: str | None) -> str:
    """Checks --on, and returns it as a job needs it. For local slots it also completes and checks their config."""
    if on in BACKENDS.keys() - {"local", "ssh"}:
        raise InputError(f"--on {on} lasts for one run; name ssh hosts, or the join file of `covey scheduler`")
    if on != "local":
        if not on.startswith("ssh:"):
            require_extra("dask", "distributed")
        if devices:
            raise InputError("--devices is for the server's own slots; a worker takes its own from COVEY_DEVICES")
        return backend_spec(on).option()[1]
    if devices:
        os.environ["COVEY_DEVICES"] = os.path.abspath(devices)
    config.folder = os.fsencode(os.path.abspath(os.path.join(state, "worker")))
    declared_devices(config)
    WorkerRuntime(config, wants_gpus=False)  # raises now what an agent would raise later
    return on


@click.group("user")
def user_command() -> None:
    """Add, list and remove a server's users, also while it runs.

    \b
    Example:
      covey user add ci --state /srv/covey
    """


@user_command.command("add")
@click.argument("name")
@click.option("--admin", is_flag=True, help="Sees and controls every run, and reserves workers.")
@_state_option
def _add(name: str, admin: bool, state: str) -> None:
    """Add a user, and print their token on the last line.

    \b
    Example:
      covey user add lead --admin --state /srv/covey
    """
    _show_token(name, Accounts(ServerState(state, create=True).catalogue).add(name, admin))


@user_command.command("token")
@click.argument("name")
@_state_option
def _token(name: str, state: str) -> None:
    """Replace a user's token, which ends the old one and its sign-ins.

    \b
    Example:
      covey user token ci --state /srv/covey
    """
    _show_token(name, Accounts(ServerState(state).catalogue).replace_token(name))


def _show_token(name: str, token: str) -> None:
    click.echo(f"The token of {name}, which cannot be shown again:", err=True)
    print(token)


@user_command.command("list")
@_state_option
def _list(state: str) -> None:
    """List the users, with the disk that each takes.

    \b
    Example:
      covey user list --state /srv/covey
    """
    server = ServerState(state)
    accounts = Accounts(server.catalogue)
    rows = []
    for user in accounts.users():
        quota = accounts.quota(user.id)
        limit = "" if quota is None else f" of {size(quota)}" if quota else ", without a quota"
        rows.append([user.name, "admin" if user.is_admin else "", size(disk_use(server.store_folder(user.id))) + limit])
    if rows:
        print("\n".join(table(rows[0], rows[1:], 3, PLAIN)))


@user_command.command("quota")
@click.argument("name")
@click.argument("quota", metavar="SIZE|none|default")
@_state_option
def _quota(name: str, quota: str, state: str) -> None:
    """Give a user a quota of their own on the server's disk, in place of that of `covey serve --quota`.

    \b
    Example:
      covey user quota ci 200G --state /srv/covey
    """
    words = {"none": 0, "default": None}
    limit = words[quota] if quota in words else scalars.size(quota, Place("the quota")) or 1
    Accounts(ServerState(state).catalogue).set_quota(name, limit)
    print(f"The quota of {name} is {size(limit) if limit else quota}")


@user_command.command("remove")
@click.argument("name")
@_state_option
def _remove(name: str, state: str) -> None:
    """Remove a user, and stop their runs. Admins still see those.

    \b
    Example:
      covey user remove ci --state /srv/covey
    """
    Accounts(ServerState(state).catalogue).remove(name)
    print(f"Removed {name}")


@click.command("backup")
@click.argument("folder", metavar="DIR")
@_state_option
def backup_command(folder: str, state: str) -> None:
    """Copy a server's state to a new folder, also while it runs. To restore it, serve from the copy.

    \b
    Example:
      covey backup /backups/covey-monday --state /srv/covey
    """
    print(f"Copied {count(back_up(ServerState(state), folder), 'run')} to {printable(folder)}")
