"""Has a server run or check a suite."""

import contextlib
import secrets
import signal
import sys
from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

import msgspec

from covey.api.arguments import Path, Words, selection_of
from covey.api.asking import asked, limit_of_failures, placement_words
from covey.api.sites import labels_wanted, offer_of, patience_of
from covey.client.bundle import SuiteBundle, make_bundle
from covey.client.runs import ServerClient, ServerRun
from covey.client.upload import Upload
from covey.client.watching import Watcher
from covey.coordinator.control import Control, controlled_by_signals
from covey.coordinator.events import Listener
from covey.model.control import ControlRequest
from covey.model.errors import CoveyError, InputError, RunError
from covey.model.request import RunOptions
from covey.model.text import escape_surrogates
from covey.model.worker import Inspection
from covey.protocol import http
from covey.reports.text import printable
from covey.suite.plan import Plan
from covey.suite.suite import Suite

_WANTED = {
    "name": "text of up to 200 characters",
    "description": "text of up to 10,000 characters",
    "priority": "a whole number from -1,000,000 to 1,000,000",
}
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
"""Not HUP: a closed terminal leaves the run to the server."""


class Submitting(TypedDict, total=False):
    """What `covey.run` takes and a server can follow, and what names a run there."""

    jobs: int | None
    select: Mapping[str, object] | None
    tasks: Words
    match: Words
    shard: tuple[int, int] | None
    repeat: int | None
    resume: bool
    failed: bool
    cache: bool
    max_failures: int | None
    timeout: float | str | None
    retries: int | None
    only: Words | Mapping[str, object]
    wait: float | str | None
    interface: str | None
    name: str | None
    description: str | None
    priority: int | None


def refuse_local_options(**options: object) -> None:
    for name in [name for name, value in options.items() if value is not None]:
        raise InputError(f"--{name} is the server's to choose; leave it out with --on URL")


def edit_of(name: str | None, description: str | None, priority: int | None) -> http.Edit:
    texts = {"name": name, "description": description}
    given = {key: escape_surrogates(text) if isinstance(text, str) else text for key, text in texts.items()}
    try:
        return msgspec.convert(given | {"priority": priority}, http.Edit)
    except msgspec.ValidationError as error:
        key = str(error).rpartition("$.")[2].rstrip("`")
        raise InputError(f"--{key}: expected {_WANTED[key]}") from None


def submit(
    client: ServerClient, suite: Suite | Path | None, tell: Listener | None, /, **given: Unpack[Submitting]
) -> ServerRun:
    """Returns once the server has the run on its disk."""
    if unknown := given.keys() - Submitting.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    wait = given.get("wait")
    edit = edit_of(given.get("name"), given.get("description"), given.get("priority"))
    selection = selection_of(
        given.get("select"), given.get("tasks", ()), given.get("match", ()), given.get("shard"), given.get("repeat")
    )
    options = RunOptions(
        offer_of(given.get("jobs"), None, None, None).slots,
        limit_of_failures(given.get("max_failures")),
        bool(given.get("cache", True)),
        labels_wanted(given.get("only", ())),
        None if wait is None else patience_of(wait),
        escape_surrogates(given.get("interface") or ""),
    )
    work = asked(
        suite,
        selection,
        given.get("resume", False),
        given.get("failed", False),
        given.get("timeout"),
        given.get("retries"),
        client,
    )
    work.request.placement = placement_words(options.only, jobs=given.get("jobs"), interface=options.interface)
    ids = None if work.ids is None else sorted(work.ids)
    upload = Upload(client, *make_bundle(work.suite, work.request, ids, options), tell or bool)
    submission = http.Submission(secrets.token_hex(16), upload.parts, edit.name or "", edit.description or "")
    submission.priority = edit.priority or 0
    submission.resume = work.resumed.number if work.resumed else None
    info = upload.until_taken(lambda: _post(client, submission))
    if work.resumed and edit != http.Edit():
        info = client.send("PATCH", f"/runs/{info.number}", edit, http.RunInfo)
    return ServerRun(client, info)


def _post(client: ServerClient, submission: http.Submission) -> http.RunInfo:
    try:
        return client.send("POST", "/runs", submission, http.RunInfo)
    except CoveyError:
        raise
    except BaseException:  # Ctrl-C; the server may have the run by now
        with contextlib.suppress(CoveyError):
            number = client.send("POST", "/runs", submission, http.RunInfo, patience=0).number
            client.ask(number, ControlRequest("stop", reason="its submission was interrupted"), patience=0)
        raise


def watch(client: ServerClient, run: ServerRun, on_event: Listener | None, control: Control | None) -> ServerRun:
    def say(text: str) -> None:
        with contextlib.suppress(OSError):
            print(f"covey: {printable(text)}", file=sys.stderr, flush=True)

    return Watcher(client, run, on_event or bool, say).watch(control or Control())


def run(
    client: ServerClient, suite: Suite | Path | None, on_event: Listener | None, control: Control | None, given: Any
) -> ServerRun:
    submitted = submit(client, suite, on_event, **given)
    control = control or Control()
    with controlled_by_signals(control, _STOPPING):
        try:
            return watch(client, submitted, on_event, control)
        except CoveyError:
            raise
        except BaseException as error:  # as in a local run
            with contextlib.suppress(CoveyError):
                reason = f"the event listener raised {type(error).__name__}"
                client.ask(submitted.number, ControlRequest("stop", reason=reason), patience=0)
            raise


def check_on(client: ServerClient, bundle: SuiteBundle, plan: Plan) -> list[Inspection]:
    upload = Upload(client, bundle, plan, bool, with_tasks=False)
    if not (workers := upload.until_taken(lambda: client.send("POST", "/checks", upload.parts, http.Workers)).workers):
        raise RunError(
            "the server has no worker that you may use" + " and that matches --only" * bool(bundle.options.only)
        )
    return workers
