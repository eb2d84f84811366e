"""Merges the attempts of a gang's members into one attempt of the gang."""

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

_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def fatal_signal(task: Task, attempt: Attempt) -> int | None:
    """Returns the signal that killed a member, if it is red for that."""
    reported = (attempt.exit_status or 0) - 128
    if not attempt.verdict.red or attempt.verdict in (Verdict.CANCELLED, Verdict.TIMEOUT):
        return None
    return attempt.signal or (reported if 0 < reported < signal.NSIG and task.command.is_shell else None)


def has_crashed(task: Task, attempt: Attempt) -> bool:
    """Says whether a member died of a signal that comes from within, such as SIGSEGV."""
    return fatal_signal(task, attempt) not in (None, *_EXTERNAL_SIGNALS)


def has_ended_normally(attempt: Attempt) -> bool:
    """Says whether a red member ran to a normal end, so that the others may do so too."""
    is_red_by_its_output = attempt.compared or attempt.cases
    is_stopped_helper = attempt.compared and attempt.exit_status is None and not attempt.signal
    has_ended_well = attempt.exit_status == 0 or attempt.verdict is Verdict.XPASS or is_stopped_helper
    return bool(is_red_by_its_output and has_ended_well)


def name_of(member: MemberAttempt) -> str:
    return member_name(member.rank, member.role)


def skips_by_status(attempt: Attempt) -> bool:
    """Says whether a member's exit status makes it a skip or a known failure."""
    return attempt.verdict in (Verdict.SKIP, Verdict.XFAIL) and bool(attempt.exit_status)


def merge_attempts(
    task: Task, members: list[MemberAttempt], lead: int, contents: Contents, stop_reason: str
) -> Attempt:
    """Returns the gang's attempt, with the output and children of the rank `lead`. `members` are in order of ending."""
    counted = [member for member in members if not member.attempt.lost or member.is_last]
    own = next(member for member in reversed(members) if member.rank == lead)
    cases = _merged_cases([own, *(member for member in counted if member is not own)], contents)
    red = _red_members(task, counted, cases)
    skipping = [member for member in counted if skips_by_status(member.attempt) and not member.was_stopped]
    deciding = [*red, *skipping, own][0]
    whole = _combined(members, own, deciding)
    for member in counted:
        if member is not own:
            whole.files += _files_in_rank_folder(member)
        if member.attempt.children not in ("", own.attempt.children):
            whole.notes.append(f"{name_of(member)} wrote children that do not run; only those of {name_of(own)} do")
    if cases:
        set_cases(whole, cases, contents)
        if not red:
            _judge_by_cases(whole, cases, counted)
    clashes = [path for path, count in Counter(file.path for file in whole.files).items() if count > 1]
    if clashes and not whole.verdict.red:
        path = escape_surrogates(to_text(clashes[0]))
        whole.set_error(f"the lead wrote {{out}}/{path}, where another rank's files go; rename it")
        whole.files = own.attempt.files
    if stop_reason and (not red or fatal_signal(task, red[0].attempt) in STOP_SIGNALS):
        whole.verdict = Verdict.CANCELLED
        whole.reason = stop_reason
    if deciding is not own or whole.verdict is Verdict.CANCELLED:
        whole.children = ""
    for member in members:
        member.attempt.files = []
    if task.judging.xfail and not whole.lost:
        _apply_xfail(whole, task, cases, contents)
        if whole.verdict is Verdict.XFAIL and red and task.gang and deciding.role in task.gang.helpers:
            whole.notes.append(f"the xfail covers a helper, {name_of(deciding)}: {deciding.attempt.reason}")
    return whole


def _red_members(task: Task, members: list[MemberAttempt], cases: list[Case]) -> list[MemberAttempt]:
    """Returns the members that are red by their own doing, with the likeliest cause of the gang's failure first."""
    red = [member for member in members if member.attempt.verdict.red and not member.was_stopped]
    if not any(case.verdict is Verdict.XPASS for case in cases):  # the known failure has happened on another rank
        red = [member for member in red if not _is_only_xpass(member.attempt)]

    def order(member: MemberAttempt) -> tuple[bool, bool, bool]:
        attempt = member.attempt
        is_covered = bool(task.judging.xfail) and attempt.verdict in (Verdict.FAIL, Verdict.NEAR)
        # The others may report their broken connections sooner than a death is reported.
        has_died = attempt.lost or fatal_signal(task, attempt) in _EXTERNAL_SIGNALS
        return is_covered, has_ended_normally(attempt), not has_died

    return sorted(red, key=order)


def _combined(members: list[MemberAttempt], lead: MemberAttempt, deciding: MemberAttempt) -> Attempt:
    """Returns the lead's attempt with the verdict of the deciding member, and the figures and notes of all."""
    attempts = [member.attempt for member in members]
    seconds_by_rank: dict[int, float] = defaultdict(float)
    notes = [f"{name_of(member)}: {note}" for member in members for note in member.attempt.notes]
    for member in members:
        seconds_by_rank[member.rank] += member.attempt.seconds
        if member.was_stopped and member.attempt.signal and member.attempt.signal not in _EXTERNAL_SIGNALS:
            notes.append(f"{name_of(member)} crashed with {signal_name(member.attempt.signal)} on its stop")
    others = sorted((member for member in members if member is not deciding), key=lambda member: member.rank)
    return replace(
        lead.attempt,
        verdict=deciding.attempt.verdict,
        reason=deciding.attempt.reason and f"{name_of(deciding)}: {deciding.attempt.reason}",
        exit_status=deciding.attempt.exit_status,
        signal=deciding.attempt.signal,
        lost=deciding.attempt.lost,
        failure=deciding.attempt.failure,
        interference=next((attempt.interference for attempt in attempts if attempt.interference), ""),
        matched_rules=list(dict.fromkeys(origin for attempt in attempts for origin in attempt.matched_rules)),
        started=min(attempt.started for attempt in attempts),
        seconds=max(seconds_by_rank.values()),
        cpu_seconds=sum(attempt.cpu_seconds for attempt in attempts),
        peak_memory=max(attempt.peak_memory or 0 for attempt in attempts) or None,
        may_lack_files=any(attempt.may_lack_files for attempt in attempts),
        metrics={name: value for attempt in (*attempts, lead.attempt) for name, value in attempt.metrics.items()},
        notes=notes,
        files=list(lead.attempt.files),
        phases=[],
        series=lead.attempt.series,
        members=[deciding, *others],
    )


def _merged_cases(members: list[MemberAttempt], contents: Contents) -> list[Case]:
    """Returns each case once, with the worst verdict that any member gives it. The lead comes first."""
    cases: dict[str, Case] = {}
    for member in (member for member in members if member.attempt.cases):
        for case in unpack_cases(contents[member.attempt.cases]):
            if member.was_stopped and member is not members[0] and not case.verdict.red:
                continue  # how far it came is a matter of chance
            if member is not members[0] and case.verdict.red:
                case.reason = f"{name_of(member)}: {case.reason or case.verdict}"
            known = cases.setdefault(case.name, case)
            if _merge_priority(case.verdict) > _merge_priority(known.verdict):
                cases[case.name] = case
    return list(cases.values())


def _merge_priority(verdict: Verdict) -> float:
    """Orders verdicts by severity, but so that a case is no skip if any rank ran it, and no xpass if any failed it."""
    return {Verdict.SKIP: -1, Verdict.XFAIL: SEVERITY[Verdict.XPASS] + 0.5}.get(verdict, SEVERITY[verdict])


def _is_only_xpass(attempt: Attempt) -> bool:
    return attempt.verdict is Verdict.XPASS and Verdict.XPASS in attempt.case_counts


def _judge_by_cases(whole: Attempt, cases: list[Case], members: list[MemberAttempt]) -> None:
    """Judges a gang with no red member. A helper that was stopped can still have reported a failure."""
    verdicts = {case.verdict for case in cases}
    if found := red_cases(cases):
        whole.verdict = found.verdict
        whole.reason = found.reason
        whole.failure = FAILING_CASES
    elif not any(skips_by_status(member.attempt) for member in members if not member.was_stopped):
        if flaky := next((member for member in members if member.attempt.verdict is Verdict.FLAKY), None):
            whole.verdict = Verdict.FLAKY
            whole.reason = f"{name_of(flaky)}: {flaky.attempt.reason}"
        elif whole.verdict is Verdict.XPASS:
            whole.verdict = Verdict.PASS if Verdict.PASS in verdicts else Verdict.XFAIL
            whole.reason = ""


def _files_in_rank_folder(member: MemberAttempt) -> list[FileEntry]:
    folder = b"rank-%d" % member.rank
    files = member.attempt.files
    moved = [replace(file, path=folder + b"/" + file.path) for file in files]
    return [FileEntry(folder, stat.S_IFDIR | 0o755), *moved] if files else []


def _apply_xfail(whole: Attempt, task: Task, cases: list[Case], contents: Contents) -> None:
    judgement = Judgement(whole.verdict, whole.reason, cases=cases, kind=whole.failure)
    mark_task(judgement, task.judging.xfail)
    whole.verdict = judgement.verdict
    whole.reason = judgement.reason
    whole.notes += judgement.notes
    if cases:
        set_cases(whole, cases, contents)
