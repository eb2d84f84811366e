"""The script and the style sheet of the view, each joined from its files."""

from collections.abc import Iterable
from importlib import resources

from msgspec import json

from covey.model.verdict import Verdict

_STATIC = resources.files("covey.reports.view") / "static"
_LIBRARIES = {"preact": ("preact.js", "preact-hooks.js"), "htm": ("htm.js",), "uplot": ("uplot.js",)}
_SCRIPTS = ("base.js", "plot.js", "tasks.js", "summary.js", "entry.js", "figures.js", "timeline.js", "run.js")


def read_asset(name: str) -> bytes:
    return (_STATIC / name).read_bytes()


def script(last: Iterable[bytes]) -> bytes:
    """Returns the libraries and the view's scripts. Those share one scope with `last`, which start the page."""
    pieces = []
    for library, names in _LIBRARIES.items():
        pieces.append(b"/* %s\n%s*/" % (library.encode(), read_asset(f"vendor/{library}.LICENSE")))
        pieces += [read_asset(f"vendor/{name}") for name in names]
    verdicts = json.encode([{"name": verdict, "isRed": verdict.red} for verdict in Verdict])
    pieces.append(b';(() => {\n"use strict";\nconst VERDICTS = %s;' % verdicts)
    return b"\n".join([*pieces, *map(read_asset, _SCRIPTS), *last, b"})();\n"])


def style_sheet() -> bytes:
    return read_asset("vendor/uplot.css") + b"\n" + read_asset("page.css")
