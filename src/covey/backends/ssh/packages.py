"""Packs covey and the libraries that its agent needs, for a host's Python and platform."""

import functools
import hashlib
import io
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

import msgspec

from covey.backends.ssh.bootstrap import platform_tags
from covey.model.errors import RunError
from covey.system.fs import temporary_folder, write_atomically
from covey.system.host import user_cache_folder
from covey.version import __version__

_COVEY = Path(__file__).parents[2]
_REQUIREMENTS = {"msgspec": f"msgspec=={msgspec.__version__}", "psutil": "psutil>=6"}
_OLDEST_GLIBC = 12
_DARWIN_TO_MACOS = 9
_packing = threading.Lock()  # so that hosts of one kind share one download


@functools.cache
def package_names() -> list[str]:
    """Returns the names under which a host keeps the packages. That of covey changes with any edit of its code."""
    digest = hashlib.sha256()
    for path in _covey_files():
        with open(path, "rb", buffering=0) as file:
            digest.update(os.fsencode(path.removeprefix(str(_COVEY))) + b"\0" + file.read() + b"\0")
    return [f"covey-{__version__}-{digest.hexdigest()[:12]}", f"msgspec-{msgspec.__version__}", "psutil"]


def packed(package: str, tags: list[str]) -> bytes:
    """Returns a package as a ZIP file, for a host with these `platform_tags`. Raises RunError."""
    with _packing:
        return _packed(package.partition("-")[0], tuple(tags))


@functools.cache
def _packed(name: str, tags: tuple[str, ...]) -> bytes:
    if name == "covey":
        return _zipped(_COVEY.parent, map(Path, _covey_files()))
    from importlib.metadata import distribution
    from importlib.util import find_spec

    abi = tags[0]
    wanted = [f"-{each}-{platform}" for platform in _wheel_platforms(tags) for each in (abi, "abi3")]
    own_tags = (distribution(name).read_text("WHEEL") or "").splitlines()
    if list(tags) != platform_tags() and not any(line.endswith(tuple(wanted)) for line in own_tags):
        return _downloaded(name, tags)
    spec = find_spec(name)
    assert spec and spec.origin
    folder = Path(spec.origin).parent
    return _zipped(folder.parent, (path for path in folder.rglob("*") if path.suffix in (".py", ".so")))


def _covey_files() -> list[str]:
    found = (os.path.join(folder, name) for folder, _, names in os.walk(_COVEY) for name in names)
    return sorted(path for path in found if path.endswith((".py", ".toml")))


def _zipped(top: Path, paths: Iterable[Path]) -> bytes:
    import zipfile

    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for path in paths:
            archive.write(path, path.relative_to(top))
    return data.getvalue()


def _wheel_platforms(tags: tuple[str, ...]) -> list[str]:
    _, system, machine, version = tags
    if system == "macosx":  # pip adds the older versions
        return [f"macosx_{max(11, int(version) - _DARWIN_TO_MACOS)}_0_{machine}"]
    if system == "manylinux":
        minors = range(int(version.split(".")[1]), _OLDEST_GLIBC - 1, -1)
        return [*(f"manylinux_2_{minor}_{machine}" for minor in minors), f"manylinux2014_{machine}"]
    return [f"{system}_1_{minor}_{machine}" for minor in (2, 1)]


def _downloaded(name: str, tags: tuple[str, ...]) -> bytes:
    """Returns a library's wheel, which pip fetches once, with the user's own index and settings."""
    requirement = _REQUIREMENTS[name]
    kept = Path(user_cache_folder(), "wheels", "-".join([requirement, *tags]))
    if kept.exists():
        return kept.read_bytes()
    abi = tags[0]
    python = f"3.{abi[3:].rstrip('dt')}"
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-input", "--only-binary", ":all:"]
    command += ["--retries", "1", "--disable-pip-version-check", "--python-version", python, "--abi", abi]
    command += [word for platform in _wheel_platforms(tags) for word in ("--platform", platform)]
    with temporary_folder("covey-wheel-") as folder:
        done = subprocess.run([*command, "--dest", folder, requirement], stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            wanted = f"{requirement} for its Python {python} on {tags[1]} {tags[2]}"
            raise RunError(f"pip here cannot get {wanted} ({cause}); name a folder with that wheel in PIP_FIND_LINKS")
        data = next(Path(folder).iterdir()).read_bytes()
    kept.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(str(kept), data)
    return data
