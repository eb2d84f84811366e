"""From the arguments of a run to its suite and its request, for a store here or a server."""

from collections.abc import Iterable

from msgspec import Struct

from covey.api.arguments import Path, Store, server_of, state_folder
from covey.model.errors import InputError
from covey.model.request import RunRequest, Selection
from covey.model.task import Labels
from covey.model.text import escape_surrogates
from covey.store.run import Run
from covey.suite import scalars
from covey.suite.fields import parse_fields
from covey.suite.place import Place
from covey.suite.suite import Suite, load, recipe_of
from covey.suite.template import PlaceholderScope


class Asked(Struct):
    suite: Suite
    request: RunRequest
    ids: Iterable[str] | None
    """Those that the selection is narrowed to."""
    resumed: Run | None
    store: Store


def asked(
    suite: Suite | Path | None,
    selection: Selection,
    resume: bool,
    failed: bool,
    timeout: float | str | None,
    retries: int | None,
    state: Store,
) -> Asked:
    if resume and failed:
        raise InputError("--resume and --failed do not go together; resume first, then run what failed")
    given = {key: value for key, value in {"timeout": timeout, "retries": retries}.items() if value is not None}
    forced = parse_fields(given, _Options(), PlaceholderScope(()))
    loaded = suite if isinstance(suite, Suite | None) else load(suite)
    server = server_of(state)
    root = loaded.root if loaded else "."
    store = server or state_folder(state, root)
    earlier = None
    ids = None
    if resume or failed:
        from covey.api.again import last_run, suite_of
        from covey.coordinator.resume import to_rerun_red, to_resume

        if earlier := last_run(store, recipe_of(loaded) if loaded else None, root):
            loaded = loaded or suite_of(earlier)
        elif failed:
            raise InputError(
                f"--failed needs an earlier run of the suite, and {server.url if server else store} has none"
            )
    loaded = loaded or load()
    request = RunRequest(recipe_of(loaded), selection, forced)
    if earlier:
        request, ids = (to_resume if resume else to_rerun_red)(earlier, request)
    return Asked(loaded, request, ids, earlier if resume else None, store)


def limit_of_failures(given: int | None) -> int | None:
    return None if given is None else scalars.integer(given, Place("--max-failures"), 1)


class _Options(Place):
    def __str__(self) -> str:
        return f"--{self.key_path}"


def placement_words(only: Labels, **options: object) -> list[str]:
    """Returns the command line's words for the options that are given, such as jobs=4."""
    words = [word for name, values in only for word in ("--only", f"{name}={','.join(values)}")]
    for name, value in options.items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list | tuple):
            words += [f"--{name}", ",".join(map(str, value)) + ","]  # a single one would read as a count
        elif value is not None and value is not False and value != "":
            words += [f"--{name}", str(value)]
    return [*map(escape_surrogates, words)]
