"""The tokens that `covey login` keeps, in a file that only its owner can read."""

import os
import re
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import DecodeError, Struct, json

from covey.model.errors import InputError


class Login(Struct, omit_defaults=True):
    token: str = ""
    ca: str = ""
    """A file with the certificate to trust."""


def plain_url(url: str) -> str:
    """One spelling for each server."""
    try:
        parts = urlsplit(url.strip())
        port = "" if parts.port in (None, {"http": 80, "https": 443}.get(parts.scheme)) else f":{parts.port}"
    except ValueError:
        parts = urlsplit("")
        port = ""
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or re.search(r"\s", url.strip()):
        raise InputError(f"{url} is no server's URL; write it as https://HOST:PORT, or http:// on loopback")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    if parts.path.strip("/") or parts.query:
        raise InputError(f"{url} is more than a server's URL; write {parts.scheme}://{host}{port}")
    return f"{parts.scheme}://{host}{port}"


def _path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "covey", "logins.json")


def logins() -> dict[str, Login]:
    """By URL, the latest last."""
    try:
        return json.decode(_path().read_text("utf-8-sig"), type=dict[str, Login])
    except FileNotFoundError:
        return {}
    except (DecodeError, UnicodeError) as error:
        raise InputError(f"{_path()} is damaged ({error}); remove it, and log in again") from None


def save_login(url: str, login: Login) -> None:
    kept = {**{other: each for other, each in logins().items() if other != url}, url: login}
    _path().parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=_path().parent, delete=False) as file:
        file.write(json.format(json.encode(kept)))
    os.replace(file.name, _path())


def latest_url() -> str:
    if not (kept := logins()):
        raise InputError("name the server with --on URL, or log in with `covey login URL`")
    return list(kept)[-1]
