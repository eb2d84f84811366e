"""The values of --on that mean Dask. This does not import Dask, which takes a second."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from typing import Any

from msgspec import json

from covey.backends.connections import ClusterRunConfig
from covey.backends.spec import BACKENDS, BackendOptions, BackendSpec
from covey.backends.transport import Transport
from covey.model.errors import InputError, suggest
from covey.system.extras import load_dask, require_extra

_SUBMITTERS = {"slurm": "sbatch", "pbs": "qsub", "lsf": "bsub", "sge": "qsub"}
_DEFAULT_MAX_WORKERS = 4


class LocalDaskSpec(BackendSpec):
    """`--on dask`, a cluster with one worker that lasts as long as the run."""

    is_local = False

    @contextlib.contextmanager
    def transport(self, config: ClusterRunConfig) -> Iterator[Transport]:
        require_extra("dask", "distributed", "cryptography")
        from covey.backends.dask.local_cluster import local_cluster

        with local_cluster() as wait_for_join_info:
            load_dask()
            from covey.backends.dask.nodes import JoinInfo
            from covey.backends.dask.transport import connected

            join = json.decode(wait_for_join_info(), type=JoinInfo)
            with connected(join.address, join.security(), config.heartbeat_timeout) as transport:
                yield transport


class DaskClusterSpec(BackendSpec):
    """A running Dask cluster, named by its address, by its join file or that file's folder, or by an open Client."""

    is_local = False
    is_on_this_host = False
    is_elastic = True
    on: Any

    def __init__(self, on: object, options: BackendOptions) -> None:
        super().__init__(os.fspath(on) if isinstance(on, os.PathLike) else on, options)
        if isinstance(self.on, str):
            _check_address_or_file(self.on)
        elif not (hasattr(on, "security") and getattr(on, "scheduler", None)):
            names = ", ".join(BACKENDS)
            raise InputError(f"--on: expected {names}, an address, a file or an open Dask Client, not {on!r}")

    def option(self) -> list[str]:
        on = self.on if isinstance(self.on, str) else self.on.scheduler.address
        return ["--on", on if "://" in on else os.path.abspath(on)]

    def transport(self, config: ClusterRunConfig) -> contextlib.AbstractContextManager[Transport]:
        require_extra("dask", "distributed")
        load_dask()
        from covey.backends.dask.nodes import JOIN_FILE, read_join
        from covey.backends.dask.transport import connected

        if not isinstance(self.on, str):
            return connected(self.on.scheduler.address, self.on.security, config.heartbeat_timeout)
        if "://" in self.on:
            return connected(self.on.rstrip("/"), None, config.heartbeat_timeout)
        join = read_join(os.path.join(self.on, JOIN_FILE) if os.path.isdir(self.on) else self.on)
        return connected(join.address, join.security(), config.heartbeat_timeout)


def _check_address_or_file(on: str) -> None:
    if on.startswith(("http://", "https://")):
        raise InputError(f"--on {on}: this takes a cluster, not a covey server; name the cluster's join file")
    if re.match(r"\w+://", on):
        if not re.fullmatch(r"(tcp|tls)://(\[[\w:.%]+\]|[\w.-]+):[0-9]{1,5}/?", on):
            raise InputError(f"--on {on}: write a Dask scheduler's address as tcp://HOST:PORT or tls://HOST:PORT")
    elif not os.path.exists(on):
        if re.fullmatch(r"[\w.-]+:[0-9]+", on):
            advice = f"write tcp://{on}"
        else:
            advice = "is the scheduler up?" if "." in on else suggest(on, BACKENDS)
        raise InputError(f"--on {on}: there is no such backend or file; {advice}")


class BatchSystemSpec(BackendSpec):
    """`--on slurm` and its like: a Dask cluster of the run's own, whose workers are jobs."""

    is_local = False
    is_on_this_host = False
    is_elastic = True
    startup_timeout = 0.0
    worker_timeout = 300.0
    takes = ("max_workers", "batch_option")

    def __init__(self, on: object, options: BackendOptions) -> None:
        super().__init__(on, options)
        require_extra("slurm", "dask_jobqueue", "distributed", "cryptography")
        for option in options.batch_option:
            if not (option.startswith("-") and option.isprintable()):
                raise InputError(f"--batch-option {option!r}: give one line that begins with -, as --partition=gpu")
        if not shutil.which(program := _SUBMITTERS[str(on)]):
            raise InputError(f"--on {on}: there is no {program} here; run covey on a host that can submit jobs")

    def transport(self, config: ClusterRunConfig) -> contextlib.AbstractContextManager[Transport]:
        from covey.backends.dask.batch import BatchConfig
        from covey.backends.dask.batch_transport import batch_cluster

        wanted = config.defaults
        gpus = []
        if self.on == "slurm" and isinstance(wanted.gpus, int) and wanted.gpus:
            gpus = [f"--gres=gpu:{wanted.gpus}"]
        jobs = BatchConfig(
            system=str(self.on),
            max_workers=self.options.max_workers or _DEFAULT_MAX_WORKERS,
            options=[*gpus, *self.options.batch_option],
            cores=wanted.slots or config.largest_cpus,
            memory=wanted.memory,
            logs=config.job_logs,
        )
        return batch_cluster(jobs, config.heartbeat_timeout)
