"""Runs commands and moves files on a device with a shell of its own.

The lease has a folder there, with an area for each command that may run at once. The host's paths stand below an area
as they do in a worker's workspace.
"""

import os
import shlex
import shutil
import stat
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator

from covey.devices.driver import ShellDriver
from covey.devices.programs import TRANSFER_TIMEOUT
from covey.model.attempt import FileEntry
from covey.model.command import Command
from covey.model.errors import RunError
from covey.model.text import to_text

SHARED = b"\0shared"
"""The link of the entry that stands for {shared}."""
_MAX_INLINE_SCRIPT = 3500

# Shell functions for ending a command's processes. Without /proc, only those in the process group are found.
#   marked MARK               prints the processes that have this variable
#   hit MARK GROUP SIGNAL     sends the signal once to each process that has the variable or is in the group
#   settle MARK GROUP TICKS   waits up to so many tenths of a second for them to end, and then kills them
_KILL_FUNCTIONS = """
marked() { for f in $(grep -ls "$1" /proc/[0-9]*/environ); do f=${f%/*}; echo ${f##*/}; done; }
group_of() { read -r x </proc/$1/stat && x=${x##*) } && x=${x#* * } && echo ${x%% *}; }
hit() { l=$(marked $1); p=; for i in $l; do [ "$(group_of $i 2>/dev/null)" = "${2:-x}" ] || p="$p $i"; done
[ -z "$2" ] || kill -$3 -$2 2>/dev/null || p="$p $2"; kill -$3 $p 2>/dev/null || :; }
settle() { n=$3; while [ $n -gt 0 ] && { [ -n "$(marked $1)" ] || kill -0 ${2:-x} 2>/dev/null; }; do
sleep 0.1; n=$((n-1)); done; hit $1 "$2" KILL; }
"""

# The command lives while the host holds standard input open. The connection's own exit status is not to be trusted.
_RUN = """
exec 3<&0 4>&2 2>/dev/null; trap : HUP
(trap '' HUP; read x <&3; : >{own}.end; read g <{own}.pid
hit {mark} "$g" TERM; settle {mark} "$g" {ticks}) >/dev/null 4>&- & w=$!
{start}
[ -e {own}.end ] && wait $w || kill -KILL $w; read g <{own}.pid; hit {mark} "$g" KILL
[ -e {metrics} ] && s="$s m"; [ -z "$l" ] || s="$s l"; echo "{token} $s" >&4
"""

# Each of these runs the command, and leaves its status in $s. Android's mksh passes on no descriptor that `exec`
# opened, unless the command names it again.
_START = """{setsid} sh -c 'exec 2>&4 4>&-; echo $$ >"$0"; exec env "$@"' {arguments} 3<&- 4>&4; s=$?"""
# A setsid that forks, as Android 11's does, exits with 0 at once. So a shell stays, and says the status through a pipe.
_START_AFTER_FORK = """{{ s=$(setsid sh -c 'trap : HUP INT QUIT TERM USR1 USR2; echo $$ >"$0"
(exec env "$@" 2>&4 4>&- 5>&-); echo $? >&5' {arguments} 3<&- 4>&4 5>&1 >&6 6>&-); }} 6>&1
[ -n "$s" ] || {{ [ -e {own}.pid ] && s=137 || s=setup; }}"""
# Prints "waits", "forks", or nothing if there is no setsid that works.
_TRY_SETSID = """s=0; x=$(setsid sh -c 'echo started; exit 7' 2>/dev/null) || s=$?
case $s$x in 7started) echo waits;; *started) echo forks;; esac"""


def _quoted(path: bytes | str) -> str:
    return shlex.quote(path if isinstance(path, str) else to_text(path))


class DeviceShell:
    """The lease's folder on a device, and the scripts that work in it."""

    def __init__(self, driver: ShellDriver, mark: str) -> None:
        self._driver = driver
        self._mark = mark
        self.base = f"{driver.settings.get('dir', driver.DIR).rstrip('/')}/covey-lease-{mark.rpartition('_')[2]}"
        self.sources: dict[str, bytes] = {}
        self._pushed: set[str] = set()
        self._launches = Counter[str]()
        self._setsid: str | None = None
        self._token = f"covey-{os.urandom(8).hex()}"
        self.done = rf"{self._token} (?P<status>\w+)(?P<metrics> m)?(?P<leftovers> l)?\r?\n".encode()

    def forget_pushed(self) -> None:
        self._pushed.clear()

    def area(self, name: str) -> str:
        return f"{self.base}/{name}"

    def _latest(self, name: str) -> tuple[str, str]:
        """Returns the mark of the area's latest command, and the stem of its own files.

        Each command has its own, or the end of one that has lost its connection could kill the next.
        """
        number = self._launches[name]
        return f"{self._mark}_on_{name}_{number}_", f"{self.area(name)}.{number}"

    def launch(self, name: str, files: list[FileEntry], command: Command, grace: float) -> list[str]:
        """Returns the host's command that lays the files out in the area and runs this one, whose paths lead there."""
        area = self.area(name)
        self._push(files)
        _, earlier = self._latest(name)
        self._launches[name] += 1
        mark, own = self._latest(name)
        setup = "\n".join(_layout(self.base, area, earlier, files))
        argv = command.to_argv()
        if command.script:
            argv[0] = b"sh"  # Android has no /bin/sh
        if b"=" in argv[0]:  # env would take it for a variable
            argv = [b"sh", b"-c", b'exec "$@"', b"sh", *argv]
        words = " ".join(map(_quoted, [*(name + b"=" + value for name, value in command.env.items()), *argv]))
        stdin = _quoted(command.stdin[0] if command.stdin else "/dev/null")
        run = _RUN.format(
            own=_quoted(own),
            mark=mark,
            ticks=round(grace * 10),
            start=self._start_line(_quoted(own), f"{_quoted(own)}.pid {mark}=1 {words} <{stdin}"),
            metrics=_quoted(command.env.get(b"COVEY_METRICS", b"")),
            token=self._token,
        )
        merge = "exec 2>&1\n" if command.merged else ""
        enter = f'[ $? = 0 ] && cd {_quoted(command.cwd)} || {{ echo "{self._token} setup" >&2; exit; }}'
        script = f"{merge}{_KILL_FUNCTIONS}(set -e\n{setup})\n{enter}{run}"
        if len(script) > _MAX_INLINE_SCRIPT:
            with tempfile.NamedTemporaryFile(dir=self._driver.folder) as file:
                file.write(os.fsencode(script))
                file.flush()
                self._run(f"mkdir -p -m 700 {_quoted(self.base)}")
                self._driver.push(file.name, f"{own}.sh")
            script = f". {_quoted(own)}.sh"
        return self._driver.shell(script)

    def _start_line(self, own: str, arguments: str) -> str:
        if self._setsid is None:
            self._setsid = self._run(_TRY_SETSID).rpartition("\n")[2]
        if self._setsid == "forks":
            return _START_AFTER_FORK.format(own=own, arguments=arguments)
        return _START.format(setsid="setsid" if self._setsid == "waits" else "", arguments=arguments)

    def wait_until_gone(self, name: str, grace: float) -> None:
        """Returns once the area's processes are gone, whose stdin has been closed."""
        mark, own = self._latest(name)
        self._run(
            f'{_KILL_FUNCTIONS}settle {mark} "$(cat {_quoted(own)}.pid 2>/dev/null)" {round(grace * 10)}', 30 + grace
        )

    def fetch(self, name: str, paths: list[bytes]) -> None:
        """Copies back those of the host's paths that exist in the area."""
        archive = f"{self.base}/back.tar"
        area = self.area(name)
        names = " ".join(_quoted(b"." + path) for path in paths)
        present = f'set --; for f in {names}; do [ ! -e "$f" ] || set -- "$@" "$f"; done'
        pack = f'[ $# = 0 ] || {{ tar -cf {_quoted(archive)} "$@"; echo some; }}'
        if self._run(f"cd {_quoted(area)}; {present}; {pack}", TRANSFER_TIMEOUT):
            with tempfile.NamedTemporaryFile() as file:
                self._driver.pull(archive, file.name)
                try:
                    _unpack(file.name, paths)
                except (OSError, tarfile.TarError) as error:
                    raise RunError(f"cannot bring its files back: {error}") from None

    def remove(self, base: str) -> None:
        """Removes this lease's folder or a dead one's, with the processes that belong to it."""
        mark = f"COVEY_MARK_{base.rpartition('-')[2]}_on_"
        folder = _quoted(base)
        self._run(
            f'{_KILL_FUNCTIONS}hit {mark} "" KILL; chmod -R u+rwx {folder} 2>/dev/null || :; rm -rf {folder}',
            TRANSFER_TIMEOUT,
        )

    def _push(self, files: list[FileEntry]) -> None:
        if not (new := {file.digest for file in files if file.digest} - self._pushed):
            return
        folder = _quoted(f"{self.base}/files")
        with tempfile.NamedTemporaryFile() as file:
            with tarfile.open(file.name, "w", format=tarfile.GNU_FORMAT) as archive:
                for digest in new:
                    with open(self.sources[digest], "rb") as source:
                        entry = tarfile.TarInfo(digest)
                        entry.size = os.fstat(source.fileno()).st_size
                        archive.addfile(entry, source)
            self._run(f"mkdir -p -m 700 {_quoted(self.base)}; mkdir -p {folder}")
            self._driver.push(file.name, f"{self.base}/files/new.tar")
        # Without -o, the tar of Android 9 tries to give the files to their owner in the archive, and fails.
        self._run(f"cd {folder}; tar -xof new.tar; rm new.tar", TRANSFER_TIMEOUT)
        self._pushed |= new

    def _run(self, script: str, timeout: float = 60) -> str:
        """Runs a script on the device, and returns what it printed."""
        output = self._driver.call(self._driver.shell(f"set -e\n{script}\necho {self._token}"), timeout)
        printed, token, _ = output.partition(self._token)
        if not token:
            raise RunError(f"it did not finish a command: {output.strip()[-300:] or 'the connection broke'}")
        return printed.strip()


def _layout(base: str, area: str, earlier: str, files: list[FileEntry]) -> Iterator[str]:
    """Yields the shell commands that empty the area, and put the files into it."""
    here = _quoted(area)
    yield f"[ -d {_quoted(base)} ] || mkdir -p -m 700 {_quoted(base)}"
    stale = " ".join(_quoted(earlier + ending) for ending in (".pid", ".end", ".sh"))
    yield f"rm -rf {here} {stale} 2>/dev/null || {{ chmod -R u+rwx {here}; rm -rf {here}; }}"
    parents = {os.path.dirname(file.path) for file in files if stat.S_ISDIR(file.mode)}
    leaves = [to_text(file.path) for file in files if stat.S_ISDIR(file.mode) and file.path not in parents]
    for first in range(0, len(leaves) or 1, 100):
        yield "mkdir -p " + " ".join(_quoted(area + path) for path in ["", *leaves[first : first + 100]])
    for file in files:
        path = _quoted(area + to_text(file.path))
        if file.digest:
            yield f"cp {_quoted(base)}/files/{file.digest} {path}; chmod {file.mode & 0o777:o} {path}"
        elif file.link == SHARED:
            yield f"mkdir -p {_quoted(base)}/shared; ln -s {_quoted(base)}/shared {path}"
        elif file.link:
            yield f"ln -s -- {_quoted(file.link)} {path}"


def _unpack(path: str, wanted: list[bytes]) -> None:
    """Writes only at and below the wanted paths, and never through a link of the archive's."""
    folders: set[bytes] = set()
    with tarfile.open(path) as archive:
        for entry in archive:
            target = os.path.normpath(b"/" + os.fsencode(entry.name).lstrip(b"/"))
            if target not in wanted and (os.path.dirname(target) not in folders or os.path.lexists(target)):
                raise OSError(f"{entry.name} lies outside them")
            if entry.isdir():
                os.makedirs(target, exist_ok=True)
                folders.add(target)
            elif entry.issym():
                if target not in wanted:
                    os.symlink(entry.linkname, target)
            elif source := archive.extractfile(entry):
                with open(target, "wb") as file:
                    shutil.copyfileobj(source, file)
                os.chmod(target, entry.mode & 0o777 | stat.S_IRUSR)
