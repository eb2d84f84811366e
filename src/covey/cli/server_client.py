"""The commands for a server's users: to log in and out, to watch, edit and share runs, and to reserve workers."""

import functools
import os
import sys
from collections.abc import Sequence
from typing import Any, Literal

import click

from covey.api.server import Server
from covey.cli import options
from covey.cli.output import ReportOutput
from covey.cli.run import run_and_report
from covey.client.connection import SavedLogin, latest_url, logins, plain_url, remove_login, save_login
from covey.client.runs import ServerClient
from covey.client.submit import watch_run
from covey.model.errors import InputError
from covey.reports.table import table
from covey.reports.text import PLAIN, printable

_on = click.option("--on", metavar="URL", help="The server. [default: that of the last `covey login`]")


def _server(on: str | None) -> Server:
    return Server(ServerClient(on or latest_url()))


@click.command("login")
@click.argument("url")
@click.option("--token", metavar="TOKEN", help="Other users of this host can see it here; without, it is asked for.")
@click.option("--ca", metavar="FILE", help="Trust this certificate, or those that it has signed.")
def login_command(url: str, token: str | None, ca: str | None) -> None:
    """Keep a token for a server. It is read from the terminal, or the last line of standard input.

    \b
    Example:
      covey login https://covey.example:8470
    """
    url = plain_url(url)
    earlier = logins().get(url, SavedLogin())
    token = (token or _read_token() or os.environ.get("COVEY_TOKEN", "")).strip()
    if not token:
        raise InputError("no token was given; an admin makes one with `covey user add`")
    login = SavedLogin(token, os.path.abspath(ca) if ca else earlier.ca)
    user = ServerClient(url, login.token, login.ca).about.user
    save_login(url, login)
    print(f"Logged in to {url} as {user}")


@click.command("logout")
@click.argument("url", required=False)
def logout_command(url: str | None) -> None:
    """Forget the token for a server, by default that of the last login. The token itself stays valid.

    \b
    Example:
      covey logout
    """
    if not (url or logins()):
        raise InputError("you are not logged in to any server")
    url = plain_url(url) if url else latest_url()
    remove_login(url)
    print(f"Logged out of {url}" + (", but COVEY_TOKEN is still set" if os.environ.get("COVEY_TOKEN") else ""))


def _read_token() -> str:
    """Returns the last line of standard input. At a terminal it prompts, unless COVEY_TOKEN is set."""
    if not sys.stdin.isatty():
        return sys.stdin.buffer.read(1 << 16).decode("utf-8-sig", "replace").strip().rpartition("\n")[2]
    try:
        return "" if os.environ.get("COVEY_TOKEN") else str(click.prompt("Token", hide_input=True, err=True))
    except click.Abort:
        raise InputError("no token was given") from None


@click.command("watch")
@click.argument("run", required=False)
@_on
@options.reports
def watch_command(run: str | None, on: str | None, **reports: Any) -> int:
    """Follow a server's run, by default your latest, and exit as `covey run` would. Ctrl-C leaves it running.

    \b
    Example:
      covey watch 12 --junit report.xml
    """
    output = ReportOutput(reports)
    client = ServerClient(on or latest_url())
    watched = Server(client).open_run(run)
    output.load_baseline(client, watched)
    watch = functools.partial(watch_run, client, watched, control=None)
    return run_and_report(watch, output, client, defers_signals=False)


@click.command("edit")
@click.argument("run")
@options.naming
@_on
def edit_command(run: str, on: str | None, **changes: Any) -> None:
    """Change the name, description or priority of a server's run, and print them.

    \b
    Example:
      covey edit 12 --name nightly --priority 5
    """
    server = _server(on)
    edited = server.edit(run, **changes) if any(each is not None for each in changes.values()) else server.open_run(run)
    print(printable(f"name: {edited.name}\ndescription: {edited.description}\npriority: {edited.priority}"))


@click.command("share")
@click.argument("run")
@click.argument("user", required=False)
@click.argument("right", type=click.Choice(["read", "full"]), required=False)
@_on
def share_command(run: str, user: str | None, right: Literal["read", "full"] | None, on: str | None) -> None:
    """Let a user see a server's run (read), or also control and remove it (full). Without a user, list who may.

    \b
    Example:
      covey share 12 ci read
    """
    if user and not right:
        raise InputError(f"add what {user} may do: read or full")
    server = _server(on)
    if user and right:
        server.share(run, user, right)
    first, *others = {server.open_run(run).owner: "owner", **server.shares(run)}.items()
    print("\n".join(table(first, others, 2, PLAIN)))


@click.command("unshare")
@click.argument("run")
@click.argument("user")
@_on
def unshare_command(run: str, user: str, on: str | None) -> None:
    """Take a user's right to a server's run away.

    \b
    Example:
      covey unshare 12 ci
    """
    _server(on).unshare(run, user)
    print(f"Run {run} is not shared with {user}")


@click.command("reserve")
@click.argument("group", required=False)
@click.argument("users", metavar="[USER]...", nargs=-1, callback=options.split_commas)
@_on
def reserve_command(group: str | None, users: Sequence[str], on: str | None) -> None:
    """As an admin, keep a group of a server's workers for these users. Without a group, list the reserved ones.

    \b
    Example:
      covey reserve gpus training ci
    """
    if group and not users:
        raise InputError(f"name the users who may use {group}; `covey unreserve` opens it to all")
    server = _server(on)
    if group:
        server.reserve(group, *users)
    lines = [f"{name}: {', '.join(names) or 'admins only'}" for name, names in server.reservations().items()]
    print(printable("\n".join(lines) or "No group is reserved"))


@click.command("unreserve")
@click.argument("group")
@_on
def unreserve_command(group: str, on: str | None) -> None:
    """As an admin, open a reserved group to all users' later runs.

    \b
    Example:
      covey unreserve gpus
    """
    _server(on).unreserve(group)
    print(f"{printable(group)} is open to all")
