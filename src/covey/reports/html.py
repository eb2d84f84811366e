"""A run's view as one file that needs no other. The parts go in as JSON, and the script sets them as text."""

import base64
import hashlib

from msgspec import json

from covey.reports.diff import Diff
from covey.reports.target import Path, writing
from covey.reports.view.assets import read_asset, script, style_sheet
from covey.reports.view.parts import RunView
from covey.store.run import Run


def write_html(run: Run, path: Path) -> None:
    """Writes what `--html` does. The path `-` is standard output."""
    write_page(run, path, gate=None)


def write_page(run: Run, path: Path, gate: Diff | None) -> None:
    """Writes the page. `gate` is the diff from a baseline, if there is one."""
    view = RunView(run, gate)
    code = script([read_asset("file.js")])
    fillings = {
        b"SCRIPT_HASH": [base64.b64encode(hashlib.sha256(code).digest())],
        b"STYLE": [style_sheet()],
        b"PARTS": [_element(name, part) for name, part in (*view.parts(), ("entries", view.entries()))],
        b"SCRIPT": [code],
    }
    with writing(path) as file:
        for index, piece in enumerate(read_asset("page.html").split(b"@@")):
            file.writelines(fillings[piece] if index % 2 else [piece])


def _element(name: str, part: object) -> bytes:
    text = json.encode(part).replace(b"<", b"\\u003c")
    return b'<script id="part-%s" type="application/json">%s</script>\n' % (name.encode(), text)
