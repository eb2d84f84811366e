"""Fills the templates. They escape every value."""

import hashlib
import time
from typing import Any

import jinja2
from litestar import Request, Response

from covey.model.text import count, duration, size
from covey.model.verdict import SEVERITY, Verdict
from covey.protocol.http import Summary
from covey.reports.text import printable

COOKIE = "covey"


def form_key(request: Request[Any, Any, Any]) -> str:
    """Another site cannot know it, and it does not give the cookie away."""
    return hashlib.sha256(b"form " + request.cookies.get(COOKIE, "").encode(errors="replace")).hexdigest()


def page(request: Request[Any, Any, Any], name: str, status: int = 200, /, **values: object) -> Response[str]:
    text = _TEMPLATES.get_template(name).render(user=request.scope.get("user"), form_key=form_key(request), **values)
    return Response(text, status_code=status, media_type="text/html")


def _style(verdict: str) -> str:
    return "is-red" if Verdict(verdict).red else "is-pass" if verdict == "pass" else "is-mild"


def _outcome(summary: Summary) -> tuple[str, str]:
    """A word and a style."""
    is_red = any(verdict.red and number for verdict, number in summary.counts.items())
    if summary.state == "running":
        return "paused" if summary.paused else "running", "is-red" if is_red else "is-mild"
    if summary.state == "finished":
        return ("failed", "is-red") if is_red else ("passed", "is-pass")
    return summary.state, "is-red"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("covey.server.web"),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "duration": duration,
    "size": size,
    "counted": count,
    "printable": printable,
    "style": _style,
    "outcome": _outcome,
    "thousands": "{:,}".format,
    "moment": lambda seconds: time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds)),
    "by_gravity": lambda counts: sorted((pair for pair in counts.items() if pair[1]), key=lambda p: SEVERITY[p[0]]),
}
