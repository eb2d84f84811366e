"""Makes the output of a stored run the expected output."""

import os
from collections.abc import Mapping

from covey.acceptance import Accepted, ExpectedFileUpdater
from covey.api.arguments import RunName, Store, Words, server_of, stored_run, words
from covey.api.options import suite_of
from covey.model.errors import InputError
from covey.model.ids import id_matcher
from covey.model.request import Selection
from covey.model.result import record_of
from covey.model.verdict import Verdict
from covey.store.run import Run, recorded_results, request_of
from covey.suite.plan import Plan
from covey.suite.suite import SUITE_FILE, Suite, document_of, load

_ACCEPTABLE_VERDICTS = (Verdict.NEW, Verdict.FAIL, Verdict.NEAR, Verdict.TIMEOUT)


def accept(
    run: RunName | None = None, *, match: Words = (), suite: Suite | None = None, state: Store = None
) -> list[Accepted]:
    """Writes the output of new, fail and near tasks to their expected files, and says what came of each.

    `suite` is needed only if it was built in Python.
    """
    run = stored_run(run, state)
    server = server_of(state)
    if server and not suite and getattr(run, "owner", None) != server.about.user:
        suite = load()  # another's suite would run its sources' commands here
    elif server and not suite:
        _check_folder(run)
    patterns = words(match, "-k")
    results = [result for result in recorded_results(run) if (task := record_of(result).task) and task.judging.expect]
    for pattern in patterns:
        if not any(map(id_matcher([pattern]), (result.id for result in results))):
            raise InputError(
                f"-k {pattern} matches no task of run {run.number} that has `expect`; it must match a whole id"
            )
    matches = id_matcher(patterns or ["*"])
    wanted = [result for result in results if result.verdict in _ACCEPTABLE_VERDICTS and matches(result.id)]
    if not wanted:
        return []
    suite = suite or suite_of(run)
    document, place = document_of(suite)
    axes = (place / "axes").table(document.get("axes", {}))
    everything = {name: ["*"] for name, source in axes.items() if isinstance(source, Mapping) and "default" in source}
    own = request_of(run).selection
    whole = Selection(everything, repeat=own.repeat)
    if own.sample:  # the whole matrix may be too large for a plan
        whole = Selection(own.values, own.tasks, repeat=own.repeat, sample=own.sample, seed=own.seed)
    return ExpectedFileUpdater(Plan(suite, whole, {}), suite.root, results).accept(wanted)


def _check_folder(run: Run) -> None:
    """Refuses a run from another checkout than the one that the user is in, where the files would be written."""
    source = request_of(run).source
    folder = os.fsdecode(os.path.dirname(source.path))
    is_here = os.path.join(os.path.realpath(folder), "").startswith(os.path.join(os.getcwd(), ""))
    if source.kind == "file" and os.path.exists(SUITE_FILE) and not is_here:
        raise InputError(f"run {run.number} was submitted from {folder}; accept it there, or run this suite")
