"""`covey check`, `scheduler` and `worker`."""

import functools
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import click

from covey.api.options import worker_config
from covey.cli import options
from covey.model.errors import InputError
from covey.model.worker import parse_labels
from covey.reports.text import Palette, printable, wants_colour
from covey.suite import scalars
from covey.suite.devices import read_devices
from covey.suite.place import Place
from covey.system.extras import load_dask, require_extra, silence_libraries
from covey.system.signals import run_until_signalled
from covey.worker import home, host
from covey.worker.runtime import WorkerRuntime

_JOIN_FILE_TIMEOUT = 5.0
_port = functools.partial(click.option, "--port", type=click.IntRange(0, 65535), metavar="PORT")


@click.command("check")
@click.argument("suite", required=False, type=click.Path(readable=False))
@options.values_and_tasks
@options.cluster
@click.option("-j", "--jobs", type=int, metavar="N", help="As for `run`.")
@click.option("--wait", metavar="TIME", default="0", help="How long to wait for a first worker.")
def check_command(suite: str | None, **arguments: Any) -> int:
    """Compare this host and every worker: versions, slots, space, the suite's tools and its [checks].

    Exit status 1 means that a worker would be left out, or lacks a tool.

    \b
    Example:
      covey check --on cluster/join.json
    """
    from covey.api.workers import check
    from covey.reports.hosts import host_lines

    first, *others = check(suite, **arguments)
    workers = others or [first]
    print("\n".join(host_lines(first if others else None, workers, Palette(wants_colour(sys.stdout)))))
    return 0 if all(worker.ok for worker in workers) else 1


@click.command("scheduler")
@click.option("--dir", "folder", required=True, metavar="DIR", help="Where join.json is written.")
@click.option(
    "--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen; 0.0.0.0 is everywhere."
)
@_port(help="[default: the folder's last, or a free one]")
def scheduler_command(folder: str, host: str, port: int | None) -> int:
    """Start a Dask scheduler that admits only holders of its join file, until it is stopped.

    \b
    Example:
      covey scheduler --dir cluster --host 0.0.0.0
    """
    nodes = _import_nodes()
    return run_until_signalled(nodes.serve_scheduler(folder, host, port, _log))


@click.command("worker")
@click.argument("join_file", metavar="JOIN-FILE")
@click.option("-j", "--jobs", type=int, metavar="N", help="Slots. [default: the cores that covey may use]")
@click.option("--label", "labels", multiple=True, metavar="NAME=VALUE|GROUP", help="For tasks to choose it by.")
@click.option("--name", default="", help="What reports call it. [default: the host's name]")
@options.resources
@click.option("--devices", metavar="FILE", help="A file with the [devices] of this host. [default: $COVEY_DEVICES]")
@click.option("--dir", "folder", metavar="DIR", help="For shipped files and {shared}. [default: ~/.cache/covey/HOST]")
@click.option("--host", "address", metavar="ADDRESS", help="Where to listen. [default: towards the scheduler]")
@_port(help="[default: a free one]")
@click.option(
    "--wait", metavar="TIME", default="60s", show_default=True, help="How long to try to reach the scheduler."
)
def worker_command(
    join_file: str,
    labels: Sequence[str],
    name: str,
    devices: str | None,
    folder: str | None,
    address: str | None,
    port: int | None,
    wait: str,
    **resources: Any,
) -> int:
    """Offer this host's slots to the cluster of a join file, until either is stopped.

    \b
    Example:
      covey worker cluster/join.json -j 8 --label gpu=a100
    """
    config = worker_config(**resources)
    seconds = scalars.seconds(wait, Place("--wait"))
    config.name = name
    config.secrets = [os.fsencode(os.path.abspath(join_file))]
    config.labels = parse_labels(labels, "--label")
    config.slots = host.slots_of(config)
    config.folder = None if folder is None else os.fsencode(os.path.abspath(folder))
    if devices is not None:
        os.environ.pop("COVEY_DEVICES", None)
        config.devices = read_devices(devices)
    host.declared_devices(config)
    WorkerRuntime(config, wants_gpus=False)  # raises now what an agent would raise later
    own = home.home_of(config)
    nodes = _import_nodes()
    deadline = time.monotonic() + _JOIN_FILE_TIMEOUT
    from covey.backends.dask.nodes import JoinInfo, read_join

    def join() -> JoinInfo:
        while not os.path.exists(join_file) and time.monotonic() < deadline:  # the scheduler may be starting too
            time.sleep(0.1)
        found = read_join(join_file)
        if not found.certificate:
            raise InputError(f"{join_file} has no certificate; for a cluster of Dask's own making, use `dask worker`")
        return found

    return run_until_signalled(
        nodes.serve_worker(join, config, folder=own, host=address, port=port, wait=seconds, log=_log)
    )


def _import_nodes() -> Any:
    """Imports the module of Dask's nodes, or raises if the `dask` extra is not installed."""
    require_extra("dask", "distributed", "cryptography")
    silence_libraries()
    load_dask()
    from covey.backends.dask import nodes

    return nodes


def _log(text: str) -> None:
    print(printable(text), flush=True)
