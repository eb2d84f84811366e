"""Finds the line of a program's output that says what went wrong. To add a kind of report, add it to `_FORMS`."""

import functools
import re
from collections.abc import Callable, Iterator

from msgspec import Struct

from covey.model.text import signal_name

MAX_TEXT_LENGTH = 300
_MAX_REPORT_SIZE = 64 << 10
"""How far past its first line a report is searched for its details."""


class Diagnosis(Struct):
    """What one report in a program's output says."""

    text: str
    """One line, without what differs between runs, such as a process id."""
    offset: int
    """Where in the output the report's first line begins."""
    rank: int
    """Of two diagnoses, that with the lower rank is more likely the cause."""
    crash: str = ""
    """The kind of crash, if it reports one, such as "AddressSanitizer: heap-use-after-free"."""


_TextAndCrash = tuple[str, str]
_FORK_FAILURE = (
    r"^(?:# )?(?:\S{1,300}: ){1,3}(?:line \d+: )?(?:[Cc]an(?:not|'t) fork|fork(?: failed)?: (?:retry: |"
    r"[Rr]esource temporarily unavailable|[Cc]annot allocate memory)).{0,100}"
)
"""What dash, bash, BusyBox, mksh and zsh say when they cannot start a process."""


class _ReportForm(Struct):
    """One program's way of reporting a fault."""

    markers: tuple[str, ...]
    """Plain texts, one of which is in each such report. Looking for them is much quicker than the regex."""
    first_line: str
    read: Callable[[str, str], _TextAndCrash] | None = None
    """Takes the first line and what follows it. By default the first line is the diagnosis."""
    prefers_last: bool = False


def _sanitizer(line: str, rest: str) -> _TextAndCrash:
    message = re.sub(r"^.*?(?=\w+Sanitizer|libFuzzer)", "", line)
    message = re.split(r" on (?:unknown )?(?:address|0x)| \(pid=| at pc |: 0x| \(0x", message)[0]
    summary = re.search(r"^.{0,40}?SUMMARY: (\w+Sanitizer: .*)", rest, re.MULTILINE)
    if summary and " leaked " not in summary[1]:
        message = summary[1]
    kind = re.split(r" \S*[/:(.]", message)[0]
    # The summary names the innermost frame, which is often the sanitizer's own copy of a libc function.
    for frame in re.finditer(r"#\d+ (?:0x\w+ in )?(\S.{0,200}?) (\S+:\d+)(?::\d+)?(?: \(.*)?$", rest, re.MULTILINE):
        if not re.search(r"sanitizer|compiler-rt|interceptor", frame[0]):
            return f"{kind} in {frame[1]} at {frame[2]}", kind
    return message, kind


def _undefined_behaviour(line: str, _rest: str) -> _TextAndCrash:
    fault = re.split(r":| 0x| -?\d| of type| for ", line.partition("runtime error: ")[2])[0]
    return line, f"UndefinedBehaviorSanitizer: {fault}"


def _valgrind(line: str, rest: str) -> _TextAndCrash:
    message = re.sub(r"^==\d+== ", "", line)
    frames = re.findall(r"(?:at|by) 0x\w+: (.*)", rest[:2000])
    own = [frame for frame in frames if "vg_replace" not in frame and "vgpreload" not in frame]
    kind = "valgrind: " + ("memory leak" if "lost" in message else message.partition(" of size")[0])
    return f"{kind} in {own[0]}" if own else kind, kind


def _python_crash(line: str, rest: str) -> _TextAndCrash:
    kind = line[line.index("Fatal Python error") :]
    stack = rest[max(rest.find("Current thread"), 0) :].lstrip().partition("\n\n")[0]
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', stack)
    tests = [frame for frame in frames if frame[2].startswith("test")]
    if not frames:
        return kind, kind
    file, number, function = (tests or frames)[0]
    return f"{kind} in {function} at {file}:{number}", kind


def _python_exception(_line: str, rest: str) -> _TextAndCrash:
    exception = re.search(r"^(?: {0,4}\| )?([^\s|].*)", rest, re.MULTILINE)
    return exception[1] if exception else "", ""


def _final_python_exception(line: str, rest: str) -> _TextAndCrash:
    """Returns an exception that ends the output, unless it only says that a command has failed."""
    exception, _ = _python_exception(line, rest)
    is_cause = rest.rstrip().endswith(exception) and "CalledProcessError" not in exception
    return exception if is_cause else "", ""


def _go_test(line: str, rest: str) -> _TextAndCrash:
    return _with_next_line(line, rest) if rest.startswith("\n ") else (line, "")


def _pytest(line: str, rest: str) -> _TextAndCrash:
    summary = re.search(r"^(?:FAILED|ERROR) (\S+)", rest, re.MULTILINE)
    message = line.removeprefix("E").strip()
    return f"{summary[1]}: {message}" if summary else message, ""


def _rust_panic(line: str, rest: str) -> _TextAndCrash:
    place = line[line.index("panicked at") :]
    return f"{place} {_first_line(rest)}" if place.endswith(":") else place, ""


def _java_exception(line: str, rest: str) -> _TextAndCrash:
    message = re.sub(r'^Exception in thread ".*?" ', "", line)
    causes = re.findall(r"^Caused by: (.*)", rest, re.MULTILINE)
    return f"{message}, caused by {causes[-1]}" if causes else message, ""


def _with_next_line(line: str, rest: str) -> _TextAndCrash:
    return f"{line} {_first_line(rest)}", ""


def _uncaught_in_cpp(line: str, rest: str) -> _TextAndCrash:
    return _with_next_line(line, rest) if _first_line(rest).startswith("what():") else (line, "")


def _fatal_signal(line: str, _rest: str) -> _TextAndCrash:
    if status := re.search(r"status (1\d\d)$", line):
        return line, signal_name(int(status[1]) - 128)
    if "seg" in line.lower():
        return line, "SIGSEGV"
    return line, "SIGABRT" if "abort" in line else "fatal signal"


def _first_line(text: str) -> str:
    return text.lstrip().partition("\n")[0]


_SANITIZERS = [
    _ReportForm(("Sanitizer", "libFuzzer"), r"(?:ERROR|WARNING|FATAL): (?:\w{1,30}Sanitizer|libFuzzer)\b", _sanitizer),
    _ReportForm((": runtime error: ",), r"(?:\d|<unknown>|\)): runtime error: ", _undefined_behaviour),
    _ReportForm(("SUMMARY: ",), r"SUMMARY: (?!UndefinedBehavior)\w{1,30}Sanitizer: ", _sanitizer),
    _ReportForm(("WARNING: DATA RACE",), r"^WARNING: DATA RACE", lambda _line, _rest: ("data race", "data race")),
    _ReportForm(
        ("== Invalid ", "== Conditional", "== Use of unin", "== Mismatched", "definitely lost in"),
        r"^==\d+== (?:Invalid |Conditional jump|Use of unin|Mismatched |.{0,80} definitely lost in)",
        _valgrind,
    ),
]
_FATAL = [
    *_SANITIZERS,
    _ReportForm(("Fatal Python error: ",), r"Fatal Python error: ", _python_crash),
    _ReportForm(("goroutine ",), r"^(?:panic|fatal error): ", lambda line, _rest: (line, "panic")),
]
"""The reports after which a test driver runs no further case."""
_TRACEBACK = r"Traceback \(most recent call last\):$"
_FORMS = [
    *_FATAL,
    _ReportForm(("internal compiler error", "LLVM ERROR"), r"internal compiler error: |^LLVM ERROR: "),
    _ReportForm(("panicked at",), r"^thread '.{0,300}panicked at ", _rust_panic),
    _ReportForm(
        ("Assertion ", "Check failed"), r"Assertion [`'].{0,1000}' failed|Assertion failed: |\] Check failed: "
    ),
    _ReportForm(
        ("terminate called", "libc++abi"), r"^terminate called |^libc\+\+abi.{0,10}: terminating", _uncaught_in_cpp
    ),
    _ReportForm(
        ("double free", "(): invalid", "*** "),
        r"^(?:double free|\w+\(\): (?:invalid|double free)|\*\*\* .{1,40} detected)",
    ),
    _ReportForm(("\nE   ",), r"^E {3,}\S", _pytest),
    _ReportForm(("Traceback (most",), _TRACEBACK, _final_python_exception, prefers_last=True),
    _ReportForm(("error",), r"^\S{1,400}?(?::\d+|\(\d+(?:,\d+)?\)): (?:fatal )?error\b|^error\[E\d+\]: "),
    _ReportForm((".go:",), r"^\S{1,400}?\.go:\d+:\d+: "),
    _ReportForm(("undefined ",), r"undefined reference to |undefined symbol: "),
    _ReportForm((": Failure\n", ": FAILED:\n"), r":\d+: (?:Failure|FAILED:)$", _with_next_line),
    _ReportForm(("--- FAIL: ",), r"^--- FAIL: ", _go_test),
    _ReportForm(("Traceback (most",), _TRACEBACK, _python_exception, prefers_last=True),
    _ReportForm(
        ("\n\tat ",), r'^(?:Exception in thread "|(?:[a-z]\w*\.)+[\w$]*(?:Exception|Error|Failure)\b)', _java_exception
    ),
    _ReportForm(("Error",), r"^[A-Z]\w{0,60}Error(?: \[\w+\])?: |^Error: "),
    _ReportForm(
        ("Segmentation fault", "SEGFAULT", "***Exception", "Subprocess aborted", "with status 1", "SIGSEGV"),
        r"Segmentation fault(?: +\(core dumped\))?$|^SEGFAULT$|\*\*\*Exception: |^Subprocess aborted$|SIGSEGV - "
        r"|' failed with status (?:129|1[3-5]\d)$",
        _fatal_signal,
    ),
    _ReportForm(("error: ",), r"^(?:[\w./+-]{1,200}: )?(?:fatal )?error: "),
]
"""Every known kind of report, with the likeliest causes first."""


def diagnose(output: str) -> Diagnosis | None:
    """Returns the report that most likely explains a failure. The output must have no colour codes."""
    for rank, form in enumerate(_FORMS):
        starts = _report_offsets(form, output)
        start = max(starts, default=None) if form.prefers_last else next(starts, None)
        found = None if start is None else _read(form, rank, output, start)
        if found and found.text:
            return found
    return None


def fatal_reports(output: str) -> Iterator[Diagnosis]:
    """Yields every report of a sanitizer, of valgrind, and of Python or Go as it dies. One may come twice."""
    for rank, form in enumerate(_FATAL):
        for start in _report_offsets(form, output):
            yield _read(form, rank, output, start)


def fork_failure(output: str) -> str:
    """Returns the reason for an error if a shell says in the output that it could not fork; else an empty one."""
    found = "fork" in output and _compiled(_FORK_FAILURE).search(output)
    return f"a shell could not start a process ({found[0]}); lower -j, or raise `ulimit -u`" if found else ""


def is_from_sanitizer(diagnosis: Diagnosis) -> bool:
    return diagnosis.rank < len(_SANITIZERS)


def mentions(reason: str, crash: str) -> bool:
    """Says whether the reason of an `xfail` shows that its author knew of this kind of crash."""
    return crash_keyword(crash).lower() in reason.lower()


def crash_keyword(crash: str) -> str:
    """Returns the part of a kind of crash that an xfail's reason must have, such as "heap-use-after-free"."""
    return crash.rpartition(": ")[2]


def _report_offsets(form: _ReportForm, output: str) -> Iterator[int]:
    """Yields the offset of each line that begins such a report."""
    if not any(marker in output for marker in form.markers):
        return
    search = _compiled(form.first_line).search
    offset = 0
    while found := search(output, offset):
        yield output.rfind("\n", 0, found.start()) + 1
        offset = output.find("\n", found.end())
        if offset < 0:
            return


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.MULTILINE)


def _read(form: _ReportForm, rank: int, output: str, start: int) -> Diagnosis:
    """Returns the diagnosis of the report that begins at `start`. Its text is empty if the report says nothing."""
    end = output.find("\n", start)
    end = len(output) if end < 0 else end
    line = output[start:end].strip()
    if len(line) > _MAX_REPORT_SIZE:  # binary data, or a progress bar
        return Diagnosis("", start, rank)
    text, crash = form.read(line, output[end : end + _MAX_REPORT_SIZE]) if form.read else (line, "")
    return Diagnosis(" ".join(text.split())[:MAX_TEXT_LENGTH], start, rank, crash[:MAX_TEXT_LENGTH])
