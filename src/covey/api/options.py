"""Checks the arguments of a run, which are the same for a store here and for a server."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

from msgspec import Struct

from covey.api.arguments import (
    Path,
    RunName,
    Store,
    Words,
    checked_name,
    from_here,
    selection_of,
    server_of,
    state_folder,
    stored_run,
    words,
)
from covey.backends.spec import BackendOptions
from covey.coordinator.resume import request_for_failed, request_to_resume
from covey.coordinator.revision import revision_of
from covey.model.errors import InputError
from covey.model.request import CACHE_BY_DEFAULT, ISOLATE, RunOptions, RunRequest, SuiteSource
from covey.model.task import Labels
from covey.model.text import escape_surrogates, to_bytes
from covey.model.worker import WorkerConfig, parse_labels, wanted_labels
from covey.store.database import FILE_NAME, Database
from covey.store.run import Run, request_of, run_numbers
from covey.suite import scalars
from covey.suite.fields import parse_fields
from covey.suite.place import Place
from covey.suite.suite import Suite, load, source_of
from covey.suite.template import PlaceholderScope


class RunArguments(TypedDict, total=False):
    """The arguments of `covey.run` that a server takes too. Each is a flag of `covey run`."""

    jobs: int | None
    select: Mapping[str, object] | None
    tasks: Words
    match: Words
    shard: tuple[int, int] | None
    repeat: int | None
    resume: bool
    failed: bool
    cache: bool
    cache_all: bool
    verify_cache: bool
    max_failures: int | None
    timeout: float | str | None
    retries: int | None
    isolate: bool
    only: Words | Mapping[str, object]
    wait: float | str | None
    interface: str | None
    name: str | None
    timings: RunName | Path | None
    sample: int | None
    seed: int | None
    run: RunName | None


class CheckedRun(Struct):
    """The checked arguments of a run, with its loaded suite and its store."""

    suite: Suite
    request: RunRequest
    options: RunOptions
    store: Store
    ids: Iterable[str] | None  # those that the selection is narrowed to
    resumed: Run | None


class _FlagPlace(Place):
    """The place of a task field that was given as a flag."""

    def __str__(self) -> str:
        return f"--{self.key_path}"


def run_options(given: RunArguments) -> RunOptions:
    max_failures = given.get("max_failures")
    wait = given.get("wait")
    return RunOptions(
        jobs=worker_config(given.get("jobs")).slots,
        max_failures=None if max_failures is None else scalars.integer(max_failures, Place("--max-failures"), 1),
        cache=bool(given.get("cache", True)),
        verify_cache=bool(given.get("verify_cache")),
        only=_labels(given.get("only", ())),
        wait=None if wait is None else scalars.seconds(wait, Place("--wait"), zero=True),
        interface=escape_surrogates(given.get("interface") or ""),
    )


def worker_config(
    jobs: int | None,
    memory: int | str | None = None,
    gpus: int | Sequence[str] | None = None,
    scratch: Path | None = None,
) -> WorkerConfig:
    return WorkerConfig(
        slots=None if jobs is None else scalars.integer(jobs, Place("-j"), 1, 1 << 20),
        memory=None if memory is None else scalars.size(memory, Place("--memory")),
        gpus=gpus if isinstance(gpus, int | None) else list(gpus),
        scratch=None if scratch is None else to_bytes(os.path.abspath(scratch)),
    )


def backend_options(linger: float | str | None, max_workers: int | None, batch_option: Words) -> BackendOptions:
    options = BackendOptions(batch_option=words(batch_option, "--batch-option"))
    if linger is not None:
        options.linger = scalars.seconds(linger, Place("--linger"), zero=True)
    if max_workers is not None:
        options.max_workers = scalars.integer(max_workers, Place("--max-workers"), 1, 10_000)
    return options


def check_run(suite: Suite | Path | None, state: Store, given: RunArguments) -> CheckedRun:
    """Loads the suite, and finds the earlier run that `resume` or `failed` means. Raises InputError."""
    options = run_options(given)
    resume = given.get("resume")
    failed = given.get("failed")
    if resume and failed:
        raise InputError("--resume and --failed do not go together; resume first, then run what failed")
    overrides = {name: value for name, value in given.items() if name in ("timeout", "retries") and value is not None}
    forced = parse_fields(overrides, _FlagPlace(), PlaceholderScope(()))
    if given.get("cache_all") or options.verify_cache:
        forced[CACHE_BY_DEFAULT] = 1
    if given.get("isolate"):
        forced[ISOLATE] = 1
    if options.verify_cache and (not options.cache or given.get("repeat")):
        raise InputError("--verify-cache has no hits to verify with --no-cache or --repeat; leave one of them out")
    loaded = suite if isinstance(suite, Suite | None) else load(suite)
    root = loaded.root if loaded else "."
    server = server_of(state)
    store = server or state_folder(state, root)
    selection = selection_of(
        select=given.get("select"),
        tasks=given.get("tasks", ()),
        match=given.get("match", ()),
        shard=given.get("shard"),
        repeat=given.get("repeat"),
        timings=given.get("timings"),
        state=store,
        sample=given.get("sample"),
        seed=given.get("seed"),
    )
    if given.get("run") is not None and not (resume or failed):
        raise InputError("--run names the run that --resume or --failed is about; add one of those")
    earlier = earlier_run(loaded, store, given.get("run")) if resume or failed else None
    if failed and not earlier:
        raise InputError(f"--failed needs an earlier run of the suite, and {server.url if server else store} has none")
    loaded = loaded or (suite_of(earlier) if earlier else load())
    request = RunRequest(source_of(loaded), selection, forced, name=checked_name(given.get("name")))
    request.revision = revision_of(loaded, forced.get("timeout"), state_folder(None if server else store))
    ids = None
    if earlier:
        request, ids = request_to_resume(earlier, request) if resume else request_for_failed(earlier, request)
    return CheckedRun(loaded, request, options, store, ids, resumed=earlier if resume else None)


def suite_of(run: Run) -> Suite:
    """Loads the suite that a stored run was made from."""
    source = request_of(run).source
    if request_of(run).is_merged:
        return load()
    if source.kind == "python":
        raise InputError(f"the suite of run {run.number} was built in Python; pass it to the same call there")
    if source.kind == "command":
        from covey.suite.ad_hoc import from_source

        return from_source(source)
    return load(from_here(os.fsdecode(source.path)))


def placement_words(only: Labels, **options: object) -> list[str]:
    """Returns the command line's words for the options that are given, such as jobs=4."""
    found = [word for name, values in only for word in ("--only", f"{name}={','.join(values)}")]
    for name, value in options.items():
        if value is True:
            found.append(f"--{name}")
        elif isinstance(value, list | tuple):
            found += [f"--{name}", ",".join(map(str, value)) + ","]  # a single one would read as a count
        elif value is not None and value is not False and value != "":
            found += [f"--{name}", str(value)]
    return list(map(escape_surrogates, found))


def _labels(only: Words | Mapping[str, object]) -> Labels:
    if isinstance(only, Mapping):
        return wanted_labels({name: words(values, "--only") for name, values in only.items()})
    return wanted_labels(parse_labels(words(only, "--only"), "--only"))


def earlier_run(suite: Suite | None, state: Store, named: RunName | None) -> Run | None:
    """Returns the named run, or else the latest of a suite's runs or of all: on a server, of one's own from here."""
    source = source_of(suite) if suite else None
    if named is not None:
        run = stored_run(named, state)
        if source and not request_of(run).is_merged and _identity(request_of(run).source) != _identity(source):
            raise InputError(f"run {run.number} is of another suite; leave the suite out, and it takes its own")
        return run
    runs: Iterable[Run] = ()
    if server := server_of(state):
        runs = server.own_runs(suite.root if suite else ".")
    elif os.path.exists(os.path.join(state_folder(state), FILE_NAME)):
        database = Database(state_folder(state))
        runs = (Run(database, number) for number in reversed(run_numbers(database)))
    return next((run for run in runs if source is None or _identity(request_of(run).source) == _identity(source)), None)


def _identity(source: SuiteSource) -> tuple[str, bytes]:
    """Returns what is equal for two sources of the same suite."""
    kind = source.label if source.label.startswith("--tests ") else source.kind
    return kind, b"" if source.kind == "python" else os.path.realpath(source.path)
