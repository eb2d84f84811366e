"""One attempt of a gang, from those of its members."""

import contextlib
import io
import signal
import stat
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from covey.judge import text
from covey.judge.evidence import Judgement
from covey.judge.report import Report, Unreadable
from covey.judge.tap import read_tap
from covey.judge.verdict import mark_known_failure
from covey.model.attempt import Attempt, Contents, KeptFile, Member, add_content, pack_cases, unpack_cases
from covey.model.gang import member_name
from covey.model.ids import to_text, unicode
from covey.model.task import Task
from covey.model.units import signal_name
from covey.model.verdict import Verdict
from covey.runner.spawn import is_shell

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def fatal_signal(task: Task, attempt: Attempt) -> int | None:
    """What killed a member that thereby failed."""
    reported = (attempt.exit_status or 0) - 128
    if not attempt.verdict.red or attempt.verdict in (Verdict.CANCELLED, Verdict.TIMEOUT):
        return None
    return attempt.signal or (reported if 0 < reported < signal.NSIG and is_shell(task.command) else None)


def has_crashed(task: Task, attempt: Attempt) -> bool:
    return fatal_signal(task, attempt) not in (None, *_FROM_OUTSIDE)


def has_only_other_output(attempt: Attempt) -> bool:
    """It has done its part, so the others may do theirs."""
    return bool(attempt.compared and attempt.exit_status == 0)


def name_of(member: Member) -> str:
    return member_name(member.rank, member.role)


def _declines(attempt: Attempt) -> bool:
    """It skips, or fails as is known, by its exit status."""
    return attempt.verdict is not Verdict.PASS and bool(attempt.exit_status)


def merged(task: Task, members: list[Member], lead: int, contents: Contents, stop_reason: str) -> Attempt:
    """`members` are in the order in which they ended. Output, cases and children are those of the rank `lead`."""
    counted = [member for member in members if not member.attempt.lost or member.is_last]
    own = next(member for member in reversed(members) if member.rank == lead)
    red = [member for member in counted if member.attempt.verdict.red and not member.was_stopped]
    # A death comes first, since the others may report their broken connections sooner than it is reported.
    red.sort(key=lambda member: not (member.attempt.lost or fatal_signal(task, member.attempt) in _FROM_OUTSIDE))
    red.sort(key=lambda member: has_only_other_output(member.attempt))
    if task.check.xfail:  # which must not hide what it does not cover
        red.sort(key=lambda member: member.attempt.verdict in (Verdict.FAIL, Verdict.NEAR))
    first = next(iter(red or [m for m in counted if _declines(m.attempt) and not m.was_stopped]), own)
    attempts = [member.attempt for member in members]
    started = min(attempt.started for attempt in attempts)
    whole = replace(
        own.attempt,
        verdict=first.attempt.verdict,
        reason=first.attempt.reason and f"{name_of(first)}: {first.attempt.reason}",
        exit_status=first.attempt.exit_status,
        signal=first.attempt.signal,
        lost=first.attempt.lost,
        started=started,
        seconds=max(attempt.started + attempt.seconds for attempt in attempts) - started,
        cpu_seconds=sum(attempt.cpu_seconds for attempt in attempts),
        peak_memory=max(attempt.peak_memory or 0 for attempt in attempts) or None,
        may_lack_files=any(attempt.may_lack_files for attempt in attempts),
        metrics={name: value for attempt in (*attempts, own.attempt) for name, value in attempt.metrics.items()},
        notes=[f"{name_of(member)}: {note}" for member in members for note in member.attempt.notes],
        files=own.attempt.files + [file for member in counted if member is not own for file in _apart(member)],
        phases=[],
        members=[first, *sorted((member for member in members if member is not first), key=lambda m: m.rank)],
    )
    for member in members:
        if member.was_stopped and member.attempt.signal not in (None, *_FROM_OUTSIDE):
            whole.notes.append(f"{name_of(member)} crashed with {signal_name(member.attempt.signal or 0)} on its stop")
    whole.notes += [note for member in counted if member is not own for note in _unread(task, member, own, contents)]
    taken = Counter(file.path for file in whole.files)
    if not whole.verdict.red and (clashes := [path for path, count in taken.items() if count > 1]):
        whole.verdict, whole.files = Verdict.ERROR, own.attempt.files
        whole.reason = (
            f"the lead wrote {{out}}/{unicode(to_text(clashes[0]))}, where another rank's files go; rename it"
        )
    if stop_reason and not red:
        whole.verdict, whole.reason = Verdict.CANCELLED, stop_reason
    if first is not own or whole.verdict is Verdict.CANCELLED:
        whole.children = ""
    for attempt in attempts:
        attempt.files = []
    if task.check.xfail and not whole.lost:
        _excuse(whole, task.check.xfail, contents)
    return whole


def _unread(task: Task, member: Member, lead: Member, contents: Contents) -> Iterator[str]:
    attempt, source = member.attempt, task.check.results
    if attempt.children not in ("", lead.attempt.children):
        yield f"{name_of(member)} wrote children that do not run; only those of {name_of(lead)} do"
    is_tap = source and source.format == "tap" and not source.file
    if is_tap and attempt.stdout and _has_failed_point(contents.get(attempt.stdout.digest, b"")):
        yield f"{name_of(member)} printed `not ok`, which does not count; only the cases of {name_of(lead)} do"


def _has_failed_point(output: bytes) -> bool:
    report = Report()
    with contextlib.suppress(Unreadable):
        read_tap(text.lines(io.BytesIO(output)), report)
    return any(case.verdict is Verdict.FAIL for case in report.cases)


def _apart(member: Member) -> list[KeptFile]:
    folder, files = b"rank-%d" % member.rank, member.attempt.files
    moved = [replace(file, path=folder + b"/" + file.path) for file in files]
    return [KeptFile(folder, stat.S_IFDIR | 0o755), *moved] if files else []


def _excuse(whole: Attempt, reason: str, contents: Contents) -> None:
    judgement = Judgement(whole.verdict, whole.reason, cases=unpack_cases(contents[whole.cases]) if whole.cases else [])
    mark_known_failure(judgement, reason)
    whole.verdict, whole.reason = judgement.verdict, judgement.reason
    if judgement.cases:
        whole.cases = add_content(contents, pack_cases(judgement.cases))
        whole.case_counts = dict(Counter(case.verdict for case in judgement.cases))
