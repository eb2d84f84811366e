"""One attempt of a gang, from those of its members."""

import signal
import stat
from collections import Counter, defaultdict

from msgspec.structs import replace

from covey.judge.evidence import Judgement
from covey.judge.known_failures import mark_task
from covey.judge.verdict import red_cases
from covey.model.attempt import Attempt, Case, Contents, FileEntry, MemberAttempt, set_cases, unpack_cases
from covey.model.failure import FAILING_CASES
from covey.model.gang import member_name
from covey.model.task import Task
from covey.model.text import escape_surrogates, signal_name, to_text
from covey.model.verdict import SEVERITY, Verdict
from covey.system.signals import STOP_SIGNALS

_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def fatal_signal(task: Task, attempt: Attempt) -> int | None:
    """What killed a member that thereby failed."""
    reported = (attempt.exit_status or 0) - 128
    if not attempt.verdict.red or attempt.verdict in (Verdict.CANCELLED, Verdict.TIMEOUT):
        return None
    return attempt.signal or (reported if 0 < reported < signal.NSIG and task.command.is_shell else None)


def has_crashed(task: Task, attempt: Attempt) -> bool:
    return fatal_signal(task, attempt) not in (None, *_FROM_OUTSIDE)


def has_done_its_part(attempt: Attempt) -> bool:
    """Says whether a red member ran to a normal end, so that the others may do so too."""
    is_red_by_what_it_said = attempt.compared or attempt.cases
    return bool(is_red_by_what_it_said and (attempt.exit_status == 0 or attempt.verdict is Verdict.XPASS))


def name_of(member: MemberAttempt) -> str:
    return member_name(member.rank, member.role)


def _declines(attempt: Attempt) -> bool:
    """It skips, or fails as is known, by its exit status."""
    return attempt.verdict in (Verdict.SKIP, Verdict.XFAIL) and bool(attempt.exit_status)


def merged(task: Task, members: list[MemberAttempt], lead: int, contents: Contents, stop_reason: str) -> Attempt:
    """`members` are in the order in which they ended. Output and children are those of the rank `lead`."""
    counted = [member for member in members if not member.attempt.lost or member.is_last]
    own = next(member for member in reversed(members) if member.rank == lead)
    cases = _merged_cases([own, *(member for member in counted if member is not own)], contents)
    red = [member for member in counted if member.attempt.verdict.red and not member.was_stopped]
    if not any(case.verdict is Verdict.XPASS for case in cases):  # the known failure has happened on another rank
        red = [member for member in red if not member.attempt.case_counts.get(Verdict.XPASS) or _is_worse(member)]
    # A death comes first, since the others may report their broken connections sooner than it is reported.
    red.sort(key=lambda member: not (member.attempt.lost or fatal_signal(task, member.attempt) in _FROM_OUTSIDE))
    red.sort(key=lambda member: has_done_its_part(member.attempt))
    if task.judging.xfail:  # which must not hide what it does not cover
        red.sort(key=lambda member: member.attempt.verdict in (Verdict.FAIL, Verdict.NEAR))
    first = next(iter(red or [m for m in counted if _declines(m.attempt) and not m.was_stopped]), own)
    attempts = [member.attempt for member in members]
    started = min(attempt.started for attempt in attempts)
    seconds_by_rank: dict[int, float] = defaultdict(float)
    for member in members:
        seconds_by_rank[member.rank] += member.attempt.seconds
    whole = replace(
        own.attempt,
        verdict=first.attempt.verdict,
        reason=first.attempt.reason and f"{name_of(first)}: {first.attempt.reason}",
        exit_status=first.attempt.exit_status,
        signal=first.attempt.signal,
        lost=first.attempt.lost,
        failure=first.attempt.failure,
        interference=next((attempt.interference for attempt in attempts if attempt.interference), ""),
        matched_rules=[*{origin: None for attempt in attempts for origin in attempt.matched_rules}],
        started=started,
        seconds=max(seconds_by_rank.values()),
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
    for member in counted:
        if member.attempt.children not in ("", own.attempt.children):
            whole.notes.append(f"{name_of(member)} wrote children that do not run; only those of {name_of(own)} do")
    if cases:
        set_cases(whole, cases, contents)
        if not red:
            _judge_by_cases(whole, cases, counted)
    taken = Counter(file.path for file in whole.files)
    if not whole.verdict.red and (clashes := [path for path, count in taken.items() if count > 1]):
        whole.verdict = Verdict.ERROR
        whole.files = own.attempt.files
        whole.reason = (
            f"the lead wrote {{out}}/{escape_surrogates(to_text(clashes[0]))}, where another rank's files go; rename it"
        )
    if stop_reason and (not red or fatal_signal(task, red[0].attempt) in STOP_SIGNALS):
        whole.verdict = Verdict.CANCELLED
        whole.reason = stop_reason
    if first is not own or whole.verdict is Verdict.CANCELLED:
        whole.children = ""
    for attempt in attempts:
        attempt.files = []
    if task.judging.xfail and not whole.lost:
        _mark(whole, task, cases, contents)
    return whole


def _merged_cases(members: list[MemberAttempt], contents: Contents) -> list[Case]:
    """Returns each case once, with the worst verdict that any member gives it. The lead comes first."""
    cases: dict[str, Case] = {}
    for member in members:
        for case in unpack_cases(contents[member.attempt.cases]) if member.attempt.cases else ():
            if member.was_stopped and member is not members[0] and not case.verdict.red:
                continue  # how far it came is a matter of chance
            if member is not members[0] and case.verdict.red:
                case.reason = f"{name_of(member)}: {case.reason or case.verdict}"
            known = cases.setdefault(case.name, case)
            if _weight(case.verdict) > _weight(known.verdict):
                cases[case.name] = case
    return list(cases.values())


def _weight(verdict: Verdict) -> float:
    """A case that some rank has run is not skipped, and one that fails on any is no unexpected pass."""
    return {Verdict.SKIP: -1, Verdict.XFAIL: SEVERITY[Verdict.XPASS] + 0.5}.get(verdict, SEVERITY[verdict])


def _is_worse(member: MemberAttempt) -> bool:
    return member.attempt.verdict is not Verdict.XPASS


def _judge_by_cases(whole: Attempt, cases: list[Case], members: list[MemberAttempt]) -> None:
    """For a gang with no red member. A helper that was stopped can still have reported a failure."""
    verdicts = {case.verdict for case in cases}
    if found := red_cases(cases):
        whole.verdict = found.verdict
        whole.reason = found.reason
        whole.failure = FAILING_CASES
    elif not any(_declines(member.attempt) for member in members if not member.was_stopped):
        if flaky := next((member for member in members if member.attempt.verdict is Verdict.FLAKY), None):
            whole.verdict = Verdict.FLAKY
            whole.reason = f"{name_of(flaky)}: {flaky.attempt.reason}"
        elif whole.verdict is Verdict.XPASS:
            whole.verdict = Verdict.PASS if Verdict.PASS in verdicts else Verdict.XFAIL
            whole.reason = ""


def _apart(member: MemberAttempt) -> list[FileEntry]:
    folder = b"rank-%d" % member.rank
    files = member.attempt.files
    moved = [replace(file, path=folder + b"/" + file.path) for file in files]
    return [FileEntry(folder, stat.S_IFDIR | 0o755), *moved] if files else []


def _mark(whole: Attempt, task: Task, cases: list[Case], contents: Contents) -> None:
    judgement = Judgement(whole.verdict, whole.reason, cases=cases, kind=whole.failure)
    mark_task(judgement, task.judging.xfail)
    whole.verdict = judgement.verdict
    whole.reason = judgement.reason
    whole.notes += judgement.notes
    if cases:
        set_cases(whole, cases, contents)
