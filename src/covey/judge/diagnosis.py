"""Finds the line of a program's output that says what went wrong."""

import functools
import re
from collections.abc import Callable, Iterator

from msgspec import Struct

from covey.model.text import signal_name

LONGEST = 300
_REPORT_SIZE = 64 << 10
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


_Reading = tuple[str, str]
"""A diagnosis's text and its kind of crash."""


class _Form(Struct):
    """One program's way of reporting a fault."""

    markers: tuple[str, ...]
    """Plain texts, one of which is in each such report. Looking for them is much quicker than the regex."""
    first_line: str
    read: Callable[[str, str], _Reading] | None = None
    """Takes the first line and what follows it. By default the first line is the diagnosis."""
    prefers_last: bool = False


def _sanitizer(line: str, rest: str) -> _Reading:
    said = re.sub(r"^.*?(?=\w+Sanitizer|libFuzzer)", "", line)
    said = re.split(r" on (?:unknown )?(?:address|0x)| \(pid=| at pc |: 0x| \(0x", said)[0]
    summary = re.search(r"^.{0,40}?SUMMARY: (\w+Sanitizer: .*)", rest, re.MULTILINE)
    if summary and " leaked " not in summary[1]:
        said = summary[1]
    kind = re.split(r" \S*[/:(.]", said)[0]
    # The summary names the innermost frame, which is often the sanitizer's own copy of a libc function.
    for frame in re.finditer(r"#\d+ (?:0x\w+ in )?(\S.{0,200}?) (\S+:\d+)(?::\d+)?(?: \(.*)?$", rest, re.MULTILINE):
        if not re.search(r"sanitizer|compiler-rt|interceptor", frame[0]):
            return f"{kind} in {frame[1]} at {frame[2]}", kind
    return said, kind


def _undefined_behaviour(line: str, _rest: str) -> _Reading:
    fault = re.split(r":| 0x| -?\d| of type| for ", line.partition("runtime error: ")[2])[0]
    return line, f"UndefinedBehaviorSanitizer: {fault}"


def _valgrind(line: str, rest: str) -> _Reading:
    said = re.sub(r"^==\d+== ", "", line)
    frames = re.findall(r"(?:at|by) 0x\w+: (.*)", rest[:2000])
    own = [frame for frame in frames if "vg_replace" not in frame and "vgpreload" not in frame]
    kind = "valgrind: " + ("memory leak" if "lost" in said else said.partition(" of size")[0])
    return f"{kind} in {own[0]}" if own else kind, kind


def _python_crash(line: str, rest: str) -> _Reading:
    kind = line[line.index("Fatal Python error") :]
    stack = rest[max(rest.find("Current thread"), 0) :].lstrip().partition("\n\n")[0]
    frames = re.findall(r'File "(.*)", line (\d+) in (.*)', stack)
    tests = [frame for frame in frames if frame[2].startswith("test")]
    if not frames:
        return kind, kind
    file, number, function = (tests or frames)[0]
    return f"{kind} in {function} at {file}:{number}", kind


def _python_exception(_line: str, rest: str) -> _Reading:
    exception = re.search(r"^(?: {0,4}\| )?([^\s|].*)", rest, re.MULTILINE)
    return exception[1] if exception else "", ""


def _final_python_exception(line: str, rest: str) -> _Reading:
    """One that ends the output outranks an earlier error, unless it only tells that a command has failed."""
    exception, _ = _python_exception(line, rest)
    is_cause = rest.rstrip().endswith(exception) and "CalledProcessError" not in exception
    return exception if is_cause else "", ""


def _go_test(line: str, rest: str) -> _Reading:
    return _with_next_line(line, rest) if rest.startswith("\n ") else (line, "")


def _pytest(line: str, rest: str) -> _Reading:
    summary = re.search(r"^(?:FAILED|ERROR) (\S+)", rest, re.MULTILINE)
    said = line.removeprefix("E").strip()
    return f"{summary[1]}: {said}" if summary else said, ""


def _rust_panic(line: str, rest: str) -> _Reading:
    place = line[line.index("panicked at") :]
    return f"{place} {_first_line(rest)}" if place.endswith(":") else place, ""


def _java_exception(line: str, rest: str) -> _Reading:
    said = re.sub(r'^Exception in thread ".*?" ', "", line)
    causes = re.findall(r"^Caused by: (.*)", rest, re.MULTILINE)
    return f"{said}, caused by {causes[-1]}" if causes else said, ""


def _with_next_line(line: str, rest: str) -> _Reading:
    return f"{line} {_first_line(rest)}", ""


def _uncaught_in_cpp(line: str, rest: str) -> _Reading:
    return _with_next_line(line, rest) if _first_line(rest).startswith("what():") else (line, "")


def _fatal_signal(line: str, _rest: str) -> _Reading:
    if status := re.search(r"status (1\d\d)$", line):
        return line, signal_name(int(status[1]) - 128)
    return line, "SIGSEGV" if re.search("(?i)seg", line) else "SIGABRT" if "abort" in line else "fatal signal"


def _first_line(text: str) -> str:
    return text.lstrip().partition("\n")[0]


_SANITIZERS = [
    _Form(("Sanitizer", "libFuzzer"), r"(?:ERROR|WARNING|FATAL): (?:\w{1,30}Sanitizer|libFuzzer)\b", _sanitizer),
    _Form((": runtime error: ",), r"(?:\d|<unknown>|\)): runtime error: ", _undefined_behaviour),
    _Form(("SUMMARY: ",), r"SUMMARY: (?!UndefinedBehavior)\w{1,30}Sanitizer: ", _sanitizer),
    _Form(("WARNING: DATA RACE",), r"^WARNING: DATA RACE", lambda _line, _rest: ("data race", "data race")),
    _Form(
        ("== Invalid ", "== Conditional", "== Use of unin", "== Mismatched", "definitely lost in"),
        r"^==\d+== (?:Invalid |Conditional jump|Use of unin|Mismatched |.{0,80} definitely lost in)",
        _valgrind,
    ),
]
_FATAL = [
    *_SANITIZERS,
    _Form(("Fatal Python error: ",), r"Fatal Python error: ", _python_crash),
    _Form(("goroutine ",), r"^(?:panic|fatal error): ", lambda line, _rest: (line, "panic")),
]
"""The reports after which a test driver runs no further case."""
_TRACEBACK = r"Traceback \(most recent call last\):$"
_FORMS = [
    *_FATAL,
    _Form(("internal compiler error", "LLVM ERROR"), r"internal compiler error: |^LLVM ERROR: "),
    _Form(("panicked at",), r"^thread '.{0,300}panicked at ", _rust_panic),
    _Form(("Assertion ", "Check failed"), r"Assertion [`'].{0,1000}' failed|Assertion failed: |\] Check failed: "),
    _Form(("terminate called", "libc++abi"), r"^terminate called |^libc\+\+abi.{0,10}: terminating", _uncaught_in_cpp),
    _Form(
        ("double free", "(): invalid", "*** "),
        r"^(?:double free|\w+\(\): (?:invalid|double free)|\*\*\* .{1,40} detected)",
    ),
    _Form(("\nE   ",), r"^E {3,}\S", _pytest),
    _Form(("Traceback (most",), _TRACEBACK, _final_python_exception, prefers_last=True),
    _Form(("error",), r"^\S{1,400}?(?::\d+|\(\d+(?:,\d+)?\)): (?:fatal )?error\b|^error\[E\d+\]: "),
    _Form((".go:",), r"^\S{1,400}?\.go:\d+:\d+: "),
    _Form(("undefined ",), r"undefined reference to |undefined symbol: "),
    _Form((": Failure\n", ": FAILED:\n"), r":\d+: (?:Failure|FAILED:)$", _with_next_line),
    _Form(("--- FAIL: ",), r"^--- FAIL: ", _go_test),
    _Form(("Traceback (most",), _TRACEBACK, _python_exception, prefers_last=True),
    _Form(
        ("\n\tat ",), r'^(?:Exception in thread "|(?:[a-z]\w*\.)+[\w$]*(?:Exception|Error|Failure)\b)', _java_exception
    ),
    _Form(("Error",), r"^[A-Z]\w{0,60}Error(?: \[\w+\])?: |^Error: "),
    _Form(
        ("Segmentation fault", "SEGFAULT", "***Exception", "Subprocess aborted", "with status 1", "SIGSEGV"),
        r"Segmentation fault(?: +\(core dumped\))?$|^SEGFAULT$|\*\*\*Exception: |^Subprocess aborted$|SIGSEGV - "
        r"|' failed with status (?:129|1[3-5]\d)$",
        _fatal_signal,
    ),
    _Form(("error: ",), r"^(?:[\w./+-]{1,200}: )?(?:fatal )?error: "),
]
"""The likeliest causes come first."""


def diagnose(output: str) -> Diagnosis | None:
    """Returns the report that most likely explains a failure. The output must have no colour codes."""
    for rank, form in enumerate(_FORMS):
        starts = _starts(form, output)
        start = max(starts, default=None) if form.prefers_last else next(starts, None)
        if start is not None and (found := _read(form, rank, output, start)).text:
            return found
    return None


def fatal_reports(output: str) -> Iterator[Diagnosis]:
    """Yields every report of a sanitizer, of valgrind, and of Python or Go as it dies. One may come twice."""
    for rank, form in enumerate(_FATAL):
        for start in _starts(form, output):
            yield _read(form, rank, output, start)


def is_from_sanitizer(diagnosis: Diagnosis) -> bool:
    return diagnosis.rank < len(_SANITIZERS)


def mentions(reason: str, crash: str) -> bool:
    """Says whether the reason of an `xfail` shows that its author knew of this kind of crash."""
    return crash.rpartition(": ")[2].lower() in reason.lower()


def _starts(form: _Form, output: str) -> Iterator[int]:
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


def _read(form: _Form, rank: int, output: str, start: int) -> Diagnosis:
    end = output.find("\n", start)
    end = len(output) if end < 0 else end
    line = output[start:end].strip()
    if len(line) > _REPORT_SIZE:  # binary data, or a progress bar
        return Diagnosis("", start, rank)
    text, crash = form.read(line, output[end : end + _REPORT_SIZE]) if form.read else (line, "")
    return Diagnosis(" ".join(text.split())[:LONGEST], start, rank, crash[:LONGEST])
