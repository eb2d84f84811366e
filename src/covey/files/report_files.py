"""Tells the reports that covey writes from other files."""

_SIGNATURES = (
    (b"<?xml", b"<testsuite"),
    (b"<testsuite", b""),
    (b'{"id":', b'"kind":"task"'),
    (b'{"traceEvents":', b""),
    (b'{"kind":"', b""),
    (b"## covey", b""),
    (b"id,task,verdict,", b""),
    (b"<!doctype html>", b"covey"),
)
"""How a report of each kind begins, and something that it has soon after."""
_MAX_READ = 1 << 20


def holds_a_report(path: str | bytes) -> bool:
    """Says whether a plain file begins as a report does. Raises OSError."""
    with open(path, "rb") as file:
        head = file.read(_MAX_READ).lower()
    return any(head.startswith(start.lower()) and marker in head for start, marker in _SIGNATURES)
