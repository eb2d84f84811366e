"""The cluster of `--on dask`: a scheduler and a worker in one process, which lives as long as its standard input."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

from msgspec import json

from covey.model.errors import RunError
from covey.system.extras import load_dask, silence_libraries
from covey.system.helpers import python_command
from covey.system.host import task_environment
from covey.system.limits import explain_start_failure, explain_thread_failure
from covey.system.signals import run_until_signalled

_START = "from covey.backends.dask.local_cluster import serve; serve()"


@contextlib.contextmanager
def local_cluster() -> Iterator[Callable[[], bytes]]:
    """Yields a function that waits for the cluster's join data, so that the caller can load Dask meanwhile."""
    command = python_command(_START)
    with explain_start_failure("the local Dask cluster"):
        process = subprocess.Popen(
            command, env=task_environment(), start_new_session=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
    with process:

        def join() -> bytes:
            line = process.stdout.readline() if process.stdout else b""
            if not line:
                raise RunError("the local Dask cluster did not start")
            return line

        yield join


def serve() -> None:
    silence_libraries()
    try:
        with explain_thread_failure(), tempfile.TemporaryDirectory(prefix="covey-dask-") as folder:
            load_dask()
            run_until_signalled(_serve(folder))
    except RunError as error:
        print(f"covey: {error}", file=sys.stderr, flush=True)
    os._exit(0)


async def _serve(folder: str) -> None:
    from covey.backends.dask import nodes
    from covey.model.worker import WorkerConfig

    join = nodes.new_join()
    is_over = asyncio.Event()
    asyncio.get_running_loop().add_reader(0, is_over.set)

    def announce(_text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(1, json.encode(join) + b"\n")

    async with nodes.scheduler_for(join, folder, nodes.LOOPBACK, 0):
        serving = nodes.serve_worker(lambda: join, WorkerConfig(), folder=folder, wait=30, log=announce)
        worker = asyncio.create_task(serving)
        worker.add_done_callback(lambda _: is_over.set())
        try:
            await is_over.wait()
        finally:
            asyncio.get_running_loop().remove_reader(0)
            worker.cancel()
            await asyncio.wait([worker])
