"""The cluster of `--on slurm`: a process with a Dask scheduler, which submits jobs through dask-jobqueue.

It lives as long as its standard input, and then cancels its jobs, so they also go if the coordinator is killed.
"""

import asyncio
import contextlib
import itertools
import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import warnings
from importlib import import_module
from typing import Any

from msgspec import Struct, json

from covey.model.errors import CoveyError, RunError
from covey.model.text import count
from covey.model.worker import WorkerConfig
from covey.system.extras import load_dask, silence_libraries
from covey.system.signals import run_until_signalled


class BatchSystem(Struct):
    """How covey uses one of dask-jobqueue's classes."""

    job_class: str
    status: str  # a command that takes a job's id, and prints something while the job is queued or runs
    log_options: list[str]
    memory_option: str  # text that only the memory directive has, by which it is left out; a NUL matches no line


SYSTEMS = {
    "slurm": BatchSystem("slurm.SLURMJob", "squeue -h -o %r -j", ["--output={}", "--no-requeue"], "--mem="),
    "pbs": BatchSystem("pbs.PBSJob", "qstat", ["-j oe", "-o {}"], "\0"),
    "lsf": BatchSystem("lsf.LSFJob", "bjobs -noheader -o stat", ["-o {}"], "#BSUB -M"),
    "sge": BatchSystem("sge.SGEJob", "qstat -j", ["-j y", "-o {}"], "\0"),
}
_NEVER_STARTS = re.compile(r"Partition(?:Config|TimeLimit)|BadConstraints|Invalid(?:Account|QOS)|\w+Max\w+PerJob\w*")
"""Slurm's reasons for which a job that it has taken waits for ever."""
_TICK = 0.1
_MAX_FAILED_STARTS = 3
_FIRST_STATUS_SECONDS = 2.0
_MAX_STATUS_SECONDS = 30.0
_JOIN_TIMEOUT = 30.0
_ASSUMED_MEMORY_PER_CORE = 2 << 30
_LOG_BYTES = 600


class BatchConfig(Struct):
    """The settings for a run's jobs."""

    system: str
    max_workers: int
    options: list[str]
    cores: int
    memory: int | None
    logs: bytes  # a folder that the nodes see


class QueueOrder(Struct):
    """An order from the coordinator, which comes as a line on standard input."""

    backlog: int | None = None
    release: str = ""
    has_failed: bool = False


class QueueStatus(Struct):
    """A report to the coordinator, as a line on standard output. The very first line is a JoinInfo instead."""

    waiting: str = ""
    problem: str = ""  # for which the run cannot go on


class _Job(Struct):
    """A job that has been submitted."""

    job: Any
    log: str
    status_due: float
    status_interval: float = _FIRST_STATUS_SECONDS
    reason: str = ""
    has_joined: bool = False


class JobPool:
    """The jobs of one run, by the numbers with which their workers' names end."""

    def __init__(self, config: BatchConfig, scheduler: Any, join: bytes) -> None:
        self._config = config
        self._system = SYSTEMS[config.system]
        self._scheduler = scheduler
        self._join = join
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count(1)
        self._backlog = 1
        self._failed_starts = 0
        self._name = "covey-" + os.urandom(4).hex()

    async def on_order(self, order: QueueOrder) -> None:
        if order.backlog is not None:
            self._backlog = order.backlog
        number = order.release.rpartition("/")[2].partition("#")[0]  # a worker that joins again has a suffix
        if number.isdecimal() and int(number) in self._jobs:
            await self._cancel(int(number))
            self._count_start(f"{order.release} is of no use" if order.has_failed else "")

    async def adjust(self) -> QueueStatus:
        """Submits or cancels one job if the backlog calls for that. Raises RunError."""
        present = {worker.name for worker in self._scheduler.workers.values()}
        for number, job in list(self._jobs.items()):
            if number in present:
                job.has_joined = True
            elif time.monotonic() > job.status_due:
                await self._poll_status(number, job)
        waiting = [number for number, job in self._jobs.items() if not job.has_joined]
        wanted = math.ceil(self._backlog / self._config.cores)
        if len(waiting) > wanted:
            await self._cancel(waiting[-1])
        elif len(waiting) < wanted and len(self._jobs) < self._config.max_workers:
            await self._submit()
        reasons = {job.reason for job in self._jobs.values() if not job.has_joined} - {"", "None"}
        text = f"{count(len(waiting), 'job')} in the queue ({', '.join(sorted(reasons))})"
        return QueueStatus(text if waiting and reasons else "")

    async def close(self) -> None:
        await asyncio.gather(*map(self._cancel, list(self._jobs)))

    async def _submit(self) -> None:
        config = self._config
        number = next(self._numbers)
        log = os.path.join(os.fsdecode(config.logs), f"{self._name}-{number}.out")
        os.makedirs(config.logs, exist_ok=True)
        module, _, name = self._system.job_class.partition(".")
        import dask.config

        job_class = getattr(import_module(f"dask_jobqueue.{module}"), name)
        site = dask.config.get(f"jobqueue.{config.system}")
        pattern = log.replace("%", "%%") if config.system == "slurm" else log
        own = [option.format(shlex.quote(pattern)) for option in self._system.log_options]
        skipped = [] if config.memory or site.get("memory") else [self._system.memory_option]
        job = job_class(
            cores=config.cores,
            processes=1,
            memory=config.memory or site.get("memory") or config.cores * _ASSUMED_MEMORY_PER_CORE,
            job_name=self._name,
            job_directives_skip=[*skipped, *site.get("job-directives-skip", ())],
            job_extra_directives=[*own, *site.get("job-extra-directives", ()), *config.options],
        )
        # The join data has the cluster's key, so it is in the script, and on no command line.
        worker = [sys.executable, "-c", "from covey.backends.dask.batch import work; work()", str(number)]
        job._command_template = f"exec {shlex.join([*worker, str(config.cores)])} <<'END'\n{self._join.decode()}\nEND"
        self._jobs[number] = _Job(job, log, time.monotonic() + _FIRST_STATUS_SECONDS)
        try:
            await asyncio.shield(job.start())
        except (RuntimeError, ValueError, OSError) as error:
            said = " ".join(str(error).rpartition("stderr:")[2].split())
            raise RunError(f"{config.system} has rejected the job: {said}") from None

    async def _cancel(self, number: int) -> None:
        job = self._jobs.pop(number)
        await job.job.close()
        with contextlib.suppress(OSError):
            os.unlink(job.log)

    async def _poll_status(self, number: int, job: _Job) -> None:
        """Learns why a job without a worker waits, or that it has ended."""
        job.status_interval = min(job.status_interval * 1.5, _MAX_STATUS_SECONDS)
        job.status_due = time.monotonic() + job.status_interval
        command = [*self._system.status.split(), job.job.job_id]
        process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = (stream.decode(errors="replace").strip() for stream in await process.communicate())
        is_unreachable = "contact" in errors or "timed out" in errors  # the batch system, so the job may still be there
        if output not in ("", "DONE", "EXIT") or is_unreachable:
            job.reason = output if len(output.splitlines()) == 1 else ""
            if _NEVER_STARTS.fullmatch(job.reason):
                wanted = " ".join([count(self._config.cores, "core"), *self._config.options])
                advice = "lower -j or --memory, or change --batch-option"
                raise RunError(f"{self._config.system} will never start a job with {wanted} ({job.reason}); {advice}")
            return
        said = f"it left no {job.log}; the nodes must see that folder"
        with contextlib.suppress(OSError), open(job.log, "rb") as file:
            said = " ".join(file.read()[-_LOG_BYTES:].decode(errors="replace").split()) or "it printed nothing"
        await self._cancel(number)
        self._count_start("" if job.has_joined else f"job {job.job.job_id} ended before its worker had joined: {said}")

    def _count_start(self, failure: str) -> None:
        """Counts the jobs in a row that gave no worker. An empty `failure` resets the count. Raises RunError."""
        self._failed_starts = self._failed_starts + 1 if failure else 0
        if self._failed_starts >= _MAX_FAILED_STARTS and not any(job.has_joined for job in self._jobs.values()):
            raise RunError(f"{self._failed_starts} jobs in a row gave no worker; {failure}")
        if self._failed_starts >= _MAX_FAILED_STARTS:  # those that work go on, and get no successors that fail again
            self._config.max_workers = max(1, len(self._jobs))


def serve(config: str) -> None:
    silence_libraries()
    warnings.simplefilter("ignore")  # such as Dask's that it has no route to the internet
    load_dask()
    with tempfile.TemporaryDirectory(prefix="covey-dask-") as folder:
        run_until_signalled(_serve(json.decode(config, type=BatchConfig), folder))
    os._exit(0)


async def _serve(config: BatchConfig, folder: str) -> None:
    from covey.backends.dask import nodes

    orders = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    join = nodes.new_join()
    async with nodes.scheduler_for(join, folder, "0.0.0.0", 0) as scheduler:
        pool = JobPool(config, scheduler, json.encode(join))
        _write_line(join)
        last_status = QueueStatus()
        try:
            while not orders.at_eof():
                with contextlib.suppress(TimeoutError):
                    if line := await asyncio.wait_for(orders.readline(), _TICK):
                        await pool.on_order(json.decode(line, type=QueueOrder))
                if not orders.at_eof() and (status := await pool.adjust()) != last_status:
                    last_status = status
                    _write_line(status)
        except CoveyError as error:
            _write_line(QueueStatus(problem=str(error)))
            await pool.close()
            await orders.read()
        finally:
            await pool.close()


def _write_line(message: Struct) -> None:
    with contextlib.suppress(OSError):
        os.write(1, json.encode(message) + b"\n")


def work() -> None:
    """Runs a job's worker, with its number and cores in the arguments and the join data on standard input."""
    silence_libraries()
    load_dask()
    from covey.backends.dask import nodes
    from covey.worker.home import home_of
    from covey.worker.host import host_name

    number, cores = map(int, sys.argv[1:])
    join = json.decode(sys.stdin.buffer.read(), type=nodes.JoinInfo)
    config = WorkerConfig(slots=cores, name=f"{host_name()}/{number}", is_batch_job=True)
    try:
        folder = home_of(config)
        serving = nodes.serve_worker(lambda: join, config, folder=folder, wait=_JOIN_TIMEOUT, log=print, name=number)
        run_until_signalled(serving)
    except CoveyError as error:
        sys.exit(str(error))
