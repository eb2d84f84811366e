"""Conversions between bytes and text, and the wording of counts, times and sizes."""

import re
import signal
from collections.abc import Sequence

_NOT_UTF8 = re.compile("[\udc80-\udcff]")

_MAX_NAME_LENGTH = 200


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def percent_encode(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in to_bytes(match[0]))


def escape_surrogates(text: str) -> str:
    """Returns text that JSON and SQLite can hold: each byte that was not UTF-8 is written %XX."""
    return text if text.isascii() else _NOT_UTF8.sub(percent_encode, text)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 60:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def size(number: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if number >> shift:
            return f"{number / (1 << shift):.1f}".removesuffix(".0") + f" {unit}"
    return count(number, "byte")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def join_truncated(words: Sequence[str], most: int = 40) -> str:
    """Joins the first words with commas, and says how many more there are."""
    shown = ", ".join(words[:most])
    return shown if len(words) <= most else f"{shown} and {len(words) - most:,} more"


def change(before: float, after: float) -> str:
    """Returns how a value has changed: in percent, or as a difference if it was 0."""
    return f"{(after - before) / abs(before):+.1%}" if before else f"{after:+.4g}"


def file_name(text: str) -> bytes:
    """Returns a name for a file or a folder that is like the text, and differs for each escaped text."""
    name = to_bytes(text.replace("/", "%2F"))
    if len(name) > _MAX_NAME_LENGTH:
        import hashlib

        digest = hashlib.sha256(name).hexdigest()[:12]
        name = f"{name[:_MAX_NAME_LENGTH].decode(errors='ignore')}-{digest}".encode()
    return name.replace(b".", b"%2E") if name in (b".", b"..") else name
