"""`covey tvm tracker`, `proxy` and `status`."""

import asyncio
import contextlib
import ipaddress
import re
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import click

from covey.cli import options
from covey.model.errors import InputError, RunError
from covey.model.text import duration
from covey.reports.table import table
from covey.reports.text import PLAIN, printable
from covey.system.signals import run_until_signalled
from covey.tvm import wire
from covey.tvm.proxy import Proxy
from covey.tvm.tracker import Tracker


def _listening(port: int) -> Callable[[Any], Any]:
    return options.all_of(
        click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen."),
        click.option("--port", default=port, type=click.IntRange(0, 65535), metavar="PORT", help=f"[default: {port}]"),
    )


def _address(_context: click.Context, _option: click.Parameter, given: str | None) -> tuple[str, int] | None:
    if given is None:
        return None
    if not (parts := re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", given)) or int(parts[2]) > 65535:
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
@_listening(9190)
def tracker_command(host: str, port: int) -> int:
    """Hand out TVM's RPC servers to clients, and say who holds which.

    \b
    Example:
      covey tvm tracker --port 9190
    """
    return run_until_signalled(_serve("Tracker", Tracker(_say).attend, host, port, lambda _: None))


@tvm_command.command("proxy")
@_listening(9090)
@click.option("--tracker", metavar="HOST:PORT", callback=_address, help="Offer its servers there.")
def proxy_command(host: str, port: int, tracker: tuple[str, int] | None) -> int:
    """Pair clients with RPC servers that can only dial out.

    \b
    Example:
      covey tvm proxy --tracker 127.0.0.1:9190
    """
    proxy = Proxy(tracker, _say)
    return run_until_signalled(
        _serve("Proxy", proxy.attend, host, port, lambda address: setattr(proxy, "address", address))
    )


@tvm_command.command("status")
@click.argument("tracker", metavar="[HOST:PORT]", default="127.0.0.1:9190", callback=_address)
def status_command(tracker: tuple[str, int]) -> None:
    """Show a tracker's keys, with who holds and who waits.

    \b
    Example:
      covey tvm status 127.0.0.1:9190
    """

    async def ask() -> Any:
        with contextlib.closing((line := await wire.tracker_at(*tracker)).writer):
            return (await line.ask(wire.SUMMARY))[1]

    try:
        summary = asyncio.run(ask())
    except wire.BROKEN as error:
        raise RunError(f"cannot ask the tracker at {tracker[0]}:{tracker[1]}: {error or 'no answer'}") from None
    rows = []
    for key, queue in summary["queue_info"].items():
        held = [each for each in summary.get("holders", ()) if each["key"] == key]
        holders = "; ".join(f"{each['holder']} has {each['server']} ({duration(each['seconds'])})" for each in held)
        rows.append(
            [
                key,
                str(queue["free"]),
                holders or "-",
                ", ".join(summary.get("waiting", {}).get(key, ())) or str(queue["pending"]),
            ]
        )
    print("\n".join(table(["key", "free", "held", "waiting"], rows, 4, PLAIN)))


async def _serve(
    name: str,
    attend: Callable[[wire.Wire], Awaitable[None]],
    host: str,
    port: int,
    on_listening: Callable[[tuple[str | None, int]], object],
) -> None:
    server = await wire.listen(attend, host, port)
    bound, port = server.sockets[0].getsockname()[:2]
    on_listening((None if ipaddress.ip_address(bound).is_unspecified else bound, port))
    reach = "any user of this host" if ipaddress.ip_address(bound).is_loopback else "anyone who reaches it"
    _say(f"{name} at {bound}:{port}")
    print(f"TVM's protocol has no authentication: {reach} can run code on the servers", file=sys.stderr, flush=True)
    await asyncio.Future()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(text), flush=True)
