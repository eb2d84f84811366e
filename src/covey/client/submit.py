"""Has a server run or check a suite."""

import contextlib
import secrets
import signal
import sys
from collections.abc import Sequence

from covey.client.bundle import SuiteBundle
from covey.client.runs import ServerClient, ServerRun
from covey.client.upload import Uploader, upload_of_suite
from covey.client.watching import RunWatcher
from covey.coordinator.control import Control, controlled_by_signals
from covey.model.control import ControlRequest
from covey.model.errors import CoveyError, RunError
from covey.model.events import Listener
from covey.model.worker import Inspection
from covey.protocol import http
from covey.reports.text import printable
from covey.suite.plan import Plan

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)  # not HUP: a closed terminal leaves the run to go on


def submit_run(
    client: ServerClient,
    upload: Uploader,
    edit: http.RunEdit,
    resume: int | None,
    notify: Sequence[str] = (),
    notify_on: http.Occasion = "end",
) -> ServerRun:
    """Uploads and submits a run, and returns it once the server has stored it. `edit` has its name and priority."""
    submission = http.RunSubmission(
        key=secrets.token_hex(16),
        parts=upload.parts,
        name=edit.name or "",
        description=edit.description or "",
        priority=edit.priority or 0,
        resume=resume,
        notify=list(notify),
        notify_on=notify_on,
    )
    info = upload.until_accepted(lambda: _post(client, submission))
    if resume and edit != http.RunEdit():
        info = client.send("PATCH", f"/runs/{info.number}", edit, http.RunInfo)
    return ServerRun(client, info)


def watch_run(client: ServerClient, run: ServerRun, listener: Listener | None, control: Control | None) -> ServerRun:
    """Passes a run's events to the listener, and returns the run once it is over."""
    return RunWatcher(client, run, listener or _ignore, _print_notice).watch(control or Control())


def watch_own_run(client: ServerClient, run: ServerRun, listener: Listener | None, control: Control) -> ServerRun:
    """Watches a run as if it were local, so that a signal or an exception of the listener's stops it."""
    with controlled_by_signals(control, _STOP_SIGNALS):
        try:
            return watch_run(client, run, listener, control)
        except CoveyError:
            raise
        except BaseException as error:
            with contextlib.suppress(CoveyError):
                reason = f"the event listener raised {type(error).__name__}"
                client.control(run.number, ControlRequest("stop", reason=reason), retry_for=0)
            raise


def check_workers(client: ServerClient, bundle: SuiteBundle, plan: Plan) -> list[Inspection]:
    upload = upload_of_suite(client, bundle, plan, listener=None, with_tasks=False)
    workers = upload.until_accepted(lambda: client.send("POST", "/checks", upload.parts, http.WorkerList)).workers
    if not workers:
        narrowed = " and that matches --only" if bundle.options.only else ""
        raise RunError(f"the server has no worker that you may use{narrowed}")
    return workers


def _post(client: ServerClient, submission: http.RunSubmission) -> http.RunInfo:
    """Submits a run. If the caller is interrupted meanwhile, it stops the run that the server may have accepted."""
    try:
        return client.send("POST", "/runs", submission, http.RunInfo)
    except CoveyError:
        raise
    except BaseException:  # Ctrl-C; the server may have the run by now
        with contextlib.suppress(CoveyError):
            number = client.send("POST", "/runs", submission, http.RunInfo, retry_for=0).number
            client.control(number, ControlRequest("stop", reason="its submission was interrupted"), retry_for=0)
        raise


def _ignore(_event: object) -> None:
    pass


def _print_notice(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"covey: {printable(text)}", file=sys.stderr, flush=True)
