"""The entry point of a job's process."""

import os
from typing import NoReturn

from covey.backends.backend import ClusterLost
from covey.model.errors import CoveyError, InputError
from covey.model.text import escape_surrogates
from covey.server import job_protocol as j
from covey.server.jobs.connection import ServerConnection
from covey.system.extras import silence_libraries

_NICENESS = 10
"""The job's niceness, which tasks on the server's own slots inherit, so that the server gets its turn."""


def main(fd: int) -> NoReturn:
    connection = ServerConnection(fd)
    os.nice(_NICENESS)
    silence_libraries()
    try:
        _carry_out(connection.received.get(), connection)
        connection.send(j.JobDone())
    except ClusterLost as error:
        connection.send(j.ClusterUnreachable(escape_surrogates(str(error))))
    except (CoveyError, OSError) as error:
        status = getattr(error, "status", 400 if isinstance(error, InputError) else 500)
        connection.send(j.JobFailed(escape_surrogates(str(error)), status, getattr(error, "digests", [])))
    os._exit(0)


def _carry_out(order: j.ToJob, connection: ServerConnection) -> None:
    if isinstance(order, j.CoordinateRun):
        from covey.server.jobs.run import coordinate

        coordinate(order, connection)
    elif isinstance(order, j.WriteReport):
        from covey.server.stored import write_report

        write_report(order)
    elif isinstance(order, j.Notify):
        from covey.server.jobs.notify import notify

        connection.send(j.Notified(notify(order)))
    elif isinstance(order, j.InspectWorkers):
        from covey.server.jobs.workers import inspect

        inspect(order, connection)
    elif isinstance(order, j.HoldDevice):
        from covey.server.jobs.workers import hold

        hold(order, connection)
