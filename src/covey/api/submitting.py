"""Submits a suite to a server."""

from collections.abc import Sequence
from typing import Any, Unpack, get_args

import msgspec

from covey.api.arguments import Path, Words, words
from covey.api.options import CheckedRun, RunArguments, check_run, placement_words
from covey.client.bundle import make_bundle
from covey.client.runs import ServerClient, ServerRun
from covey.client.submit import submit_run, watch_own_run
from covey.client.upload import upload_of_suite
from covey.coordinator.control import Control
from covey.model.errors import InputError
from covey.model.events import Listener
from covey.model.text import escape_surrogates
from covey.protocol import http
from covey.suite import scalars
from covey.suite.place import Place
from covey.suite.suite import Suite

_WANTED = {
    "name": "text of up to 200 characters",
    "description": "text of up to 10,000 characters",
    "priority": "a whole number from -1,000,000 to 1,000,000",
}


class SubmitArguments(RunArguments, total=False):
    """The arguments of a run on a server, with those that describe it there."""

    description: str | None
    priority: int | None
    notify: Words
    notify_on: http.Occasion | None


def refuse_local_options(**options: object) -> None:
    if given := [name for name, value in options.items() if value not in (None, ())]:
        raise InputError(f"--{given[0].replace('_', '-')} is the server's to choose; leave it out with --on URL")


def edit_of(name: str | None, description: str | None, priority: int | None) -> http.RunEdit:
    texts = {"name": name, "description": description}
    given = {key: escape_surrogates(text) if isinstance(text, str) else text for key, text in texts.items()}
    try:
        return msgspec.convert(given | {"priority": priority}, http.RunEdit)
    except msgspec.ValidationError as error:
        key = str(error).rpartition("$.")[2].rstrip("`")
        raise InputError(f"--{key}: expected {_WANTED[key]}") from None


def submit(
    client: ServerClient, suite: Suite | Path | None, listener: Listener | None, /, **given: Unpack[SubmitArguments]
) -> ServerRun:
    if unknown := given.keys() - SubmitArguments.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    edit = edit_of(given.get("name"), given.get("description"), given.get("priority"))
    notify = words(given.get("notify") or (), "--notify")
    occasion = given.get("notify_on") or "end"
    scalars.choice(occasion, Place("--notify-on"), get_args(http.Occasion))
    if given.get("notify_on") and not notify:
        raise InputError("--notify-on says when to notify; say whom with --notify NAME")
    for name in notify:
        if name not in client.about.destinations:  # checked here, since an older server would ignore it
            raise InputError(http.no_destination(name, client.about.destinations))
    return _submit_checked(client, check_run(suite, client, given), edit, listener, notify, occasion)


def run_checked_on_server(client: ServerClient, checked: CheckedRun, control: Control) -> ServerRun:
    run = _submit_checked(client, checked, http.RunEdit(name=checked.request.name), listener=None)
    return watch_own_run(client, run, listener=None, control=control)


def _submit_checked(
    client: ServerClient,
    checked: CheckedRun,
    edit: http.RunEdit,
    listener: Listener | None,
    notify: Sequence[str] = (),
    occasion: http.Occasion = "end",
) -> ServerRun:
    options = checked.options
    checked.request.placement = placement_words(options.only, jobs=options.jobs, interface=options.interface)
    ids = None if checked.ids is None else sorted(checked.ids)
    bundle, plan = make_bundle(checked.suite, checked.request, ids, options)
    resumed = checked.resumed.number if checked.resumed else None
    return submit_run(client, upload_of_suite(client, bundle, plan, listener), edit, resumed, notify, occasion)


def run(
    client: ServerClient, suite: Suite | Path | None, listener: Listener | None, control: Control | None, given: Any
) -> ServerRun:
    return watch_own_run(client, submit(client, suite, listener, **given), listener, control or Control())
