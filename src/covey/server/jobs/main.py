"""Where a job's process begins."""

import os
from typing import NoReturn

from covey.backends.backend import ClusterLost
from covey.model.errors import CoveyError, InputError
from covey.model.text import escape_surrogates
from covey.server.jobs import protocol as j
from covey.server.jobs.line import ServerConnection
from covey.system.extras import silence_libraries

_NICENESS = 10
"""Tasks on the server's own slots inherit it, and leave the server its turn."""


def main(fd: int) -> NoReturn:
    line = ServerConnection(fd)
    os.nice(_NICENESS)
    silence_libraries()
    try:
        _do(line.heard.get(), line)
        line.say(j.JobDone())
    except ClusterLost as error:
        line.say(j.ClusterUnreachable(escape_surrogates(str(error))))
    except (CoveyError, OSError) as error:
        status = getattr(error, "status", 400 if isinstance(error, InputError) else 500)
        line.say(j.JobFailed(escape_surrogates(str(error)), status, getattr(error, "digests", [])))
    os._exit(0)


def _do(work: j.ToJob, line: ServerConnection) -> None:
    if isinstance(work, j.CoordinateRun):
        from covey.server.jobs.coordinating import coordinate

        coordinate(work, line)
    elif isinstance(work, j.WriteReport):
        from covey.server.stored import write_report

        write_report(work)
    elif isinstance(work, j.InspectWorkers | j.HoldDevice):
        from covey.server.jobs.visiting import hold, inspect

        inspect(work, line) if isinstance(work, j.InspectWorkers) else hold(work, line)
