"""`covey tvm tracker`, `proxy` and `status`."""

import asyncio
import contextlib
import ipaddress
import re
import sys
from collections.abc import Callable
from typing import Any

import click

from covey.cli import options
from covey.model.errors import InputError, RunError
from covey.model.text import duration
from covey.reports.table import table
from covey.reports.text import PLAIN, printable
from covey.system.signals import run_until_signalled
from covey.tvm import wire
from covey.tvm.proxy import TvmProxy
from covey.tvm.tracker import TvmTracker


def _listen_options(port: int) -> Callable[[Any], Any]:
    return options.all_of(
        click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen."),
        click.option("--port", default=port, type=click.IntRange(0, 65535), metavar="PORT", help=f"[default: {port}]"),
    )


def _parse_address(_context: click.Context, _option: click.Parameter, given: str | None) -> tuple[str, int] | None:
    if given is None:
        return None
    parts = re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", given)
    if not parts or int(parts[2]) > 65535:
        raise InputError(f"{given}: write the tracker's address as HOST:PORT, such as 127.0.0.1:9190")
    return parts[1], int(parts[2])


@click.group("tvm")
def tvm_command() -> None:
    """Serve TVM's RPC servers and clients. Its protocol has no authentication.

    \b
    Example:
      covey tvm tracker
    """


@tvm_command.command("tracker")
@_listen_options(9190)
def tracker_command(host: str, port: int) -> int:
    """Hand out TVM's RPC servers to clients, and say who holds which.

    \b
    Example:
      covey tvm tracker --port 9190
    """
    return run_until_signalled(_listen("Tracker", TvmTracker(_log), host, port))


@tvm_command.command("proxy")
@_listen_options(9090)
@click.option("--tracker", metavar="HOST:PORT", callback=_parse_address, help="Offer its servers there.")
def proxy_command(host: str, port: int, tracker: tuple[str, int] | None) -> int:
    """Pair clients with RPC servers that can only dial out.

    \b
    Example:
      covey tvm proxy --tracker 127.0.0.1:9190
    """
    return run_until_signalled(_listen("Proxy", TvmProxy(tracker, _log), host, port))


@tvm_command.command("status")
@click.argument("tracker", metavar="[HOST:PORT]", default="127.0.0.1:9190", callback=_parse_address)
def status_command(tracker: tuple[str, int]) -> None:
    """Show a tracker's keys, with who holds and who waits.

    \b
    Example:
      covey tvm status 127.0.0.1:9190
    """
    try:
        summary = asyncio.run(_fetch_summary(tracker))
    except wire.PEER_ERRORS as error:
        raise RunError(f"cannot ask the tracker at {tracker[0]}:{tracker[1]}: {error or 'no answer'}") from None
    rows = []
    for key, queue in summary["queue_info"].items():
        held = [each for each in summary.get("holders", ()) if each["key"] == key]
        holders = "; ".join(f"{each['holder']} has {each['server']} ({duration(each['seconds'])})" for each in held)
        waiting = ", ".join(summary.get("waiting", {}).get(key, ()))
        rows.append([key, str(queue["free"]), holders or "-", waiting or str(queue["pending"])])
    print("\n".join(table(["key", "free", "held", "waiting"], rows, 4, PLAIN)))


async def _fetch_summary(address: tuple[str, int]) -> Any:
    tracker = await wire.connect_to_tracker(*address)
    with contextlib.closing(tracker.writer):
        return (await tracker.request(wire.SUMMARY))[1]


async def _listen(name: str, service: TvmTracker | TvmProxy, host: str, port: int) -> None:
    """Serves until it is cancelled."""
    server = await wire.listen(service.serve, host, port)
    host, port = server.sockets[0].getsockname()[:2]
    bound = ipaddress.ip_address(host)
    if isinstance(service, TvmProxy):
        service.address = (None if bound.is_unspecified else host, port)
    who = "any user of this host" if bound.is_loopback else "anyone who reaches it"
    _log(f"{name} at {host}:{port}")
    print(f"TVM's protocol has no authentication: {who} can run code on the servers", file=sys.stderr, flush=True)
    await asyncio.Future()


def _log(text: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(text), flush=True)
