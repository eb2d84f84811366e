"""`covey devices` and `covey lease`."""

import os
import shlex
import signal
import subprocess
import sys

import click

from covey.api import devices
from covey.cli import options
from covey.devices.lease import Lease
from covey.model.errors import InputError
from covey.model.text import escape_surrogates
from covey.reports.table import table
from covey.reports.text import Palette, printable, wants_colour


@click.command("devices")
@click.argument("suite", required=False, type=click.Path(readable=False))
@click.option("--discover", is_flag=True, help="Also look for Android devices and Apple's simulators.")
@options.on
def devices_command(suite: str | None, discover: bool, on: str) -> None:
    """List the devices of a suite or a devices file: their state, holder and queue.

    \b
    Example:
      covey devices --discover
    """
    if not (found := devices.list_devices(suite, on=on, discover=discover)):
        print("No device is declared; add [devices.NAME] to the suite, or try --discover")
        return
    first_column = 1 if on == "local" else 0
    heads = ["worker", "device", "key", "kind", "state", "holder", "queue"][first_column:]
    rows = [[d.worker, d.name, d.key, d.kind, d.state, d.holder, "; ".join(d.queue)][first_column:] for d in found]
    print("\n".join(table(heads, rows, len(heads), Palette(wants_colour(sys.stdout)))))
    for device in filter(lambda device: device.note, found):
        print(printable(f"{device.name}: {device.note}"))


class _LeaseCommand(options.CommandWithArgv):
    """The command `covey lease`, whose usage line shows the command after --."""

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "KEY", "[-- COMMAND...]"]


@click.command("lease", cls=_LeaseCommand)
@click.argument("key")
@click.option("--suite", "--devices", metavar="FILE", help="Where devices are declared. [default: covey.toml]")
@click.option("--wait", metavar="TIME", help="Give up if none is free by then.")
@click.option("--revoke", is_flag=True, help="Take the device back from its holder, who is stopped.")
@click.option("--on", default="local", metavar="URL", help="A device of this server's.")
def lease_command(
    key: str, suite: str | None, wait: str | None, revoke: bool, on: str, command: list[str] | None
) -> int:
    """Hold a device while a command runs on this host, and exit as it does. KEY may be a device's name.

    The command has {device.name} and the other fields, also as COVEY_DEVICE_NAME and so on.

    \b
    Examples:
      covey lease android -- adb -s {device.serial} logcat
      covey lease --revoke android
    """
    if revoke == bool(command):
        raise InputError("give either a command after --, such as -- $SHELL, or --revoke")
    if not command:
        revoked = devices.revoke(key, suite, on=on)
        if not revoked and on != "local":
            print(f"Nobody has a lease of {printable(key)}; to take it from a run, stop the run")
            return 0
        lines = [f"Took {device.name} from {device.holder}" for device in revoked] or [f"Nobody holds {key}"]
        print(printable("\n".join(lines)))
        return 0

    def notice(text: str) -> None:
        print(f"covey: {printable(text)}", file=sys.stderr, flush=True)

    def stop() -> None:
        for process in running:
            process.terminate()

    running: list[subprocess.Popen[bytes]] = []
    purpose = escape_surrogates(shlex.join(["covey", "lease", "--", *command]))[:100]
    with devices.leased(key, suite, wait, on, purpose=purpose, on_waiting=notice, on_lost=stop) as lease:
        argv = _argv(command, lease)
        try:
            running.append(subprocess.Popen(argv, env=os.environ | lease.env))
        except OSError as error:
            notice(f"cannot start {os.fsdecode(argv[0])}: {error.strerror}")
            return 127
        for number in (signal.SIGINT, signal.SIGQUIT):  # the terminal sends them to the command too
            signal.signal(number, lambda *_: None)
        status = running[0].wait()
    return status if status >= 0 else 128 - status


def _argv(command: list[str], lease: Lease) -> list[bytes]:
    """Returns the argv of the user's command, with {device.FIELD} filled in."""
    from covey.model.command import Command
    from covey.suite.place import Place
    from covey.suite.template import Placeholder, PlaceholderScope

    def lookup(ref: Placeholder) -> list[bytes]:
        if ref.path[0] not in lease.fields:
            raise InputError(f"{lease.name} has no {ref}; it has {', '.join(lease.fields)}")
        return [os.fsencode(lease.fields[ref.path[0]])]

    template = PlaceholderScope((), ("device",)).runnable(command if command[1:] else command[0], Place("the command"))
    argv, script = template.fill(lookup)
    return Command(b"", argv, script).to_argv()
