"""The list of commands. It finds the one that is called, and turns its outcome into an exit status."""

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Callable
from importlib import import_module

import click

from covey.model.errors import CoveyError, InputError, suggest
from covey.reports.text import printable
from covey.system.limits import explain_thread_failure
from covey.system.signals import STOP_SIGNALS
from covey.version import __version__

_SECTIONS = {
    "Running": {"run": ["run", "list"], "control": ["status", "tail", "pause", "unpause", "stop"]},
    "Results": {
        "show": ["show"],
        "results": ["report", "runs", "diff", "compare", "merge", "accept", "fetch", "rm", "clean"],
    },
    "Why it is red": {"why": ["history", "flaky", "bisect"]},
    "Setting up": {"init": ["init", "schema"], "completion": ["completion"]},
    "Clusters and devices": {
        "cluster": ["check", "scheduler", "worker"],
        "devices": ["devices", "lease"],
        "tvm": ["tvm"],
    },
    "Using a server": {"server_client": ["login", "logout", "watch", "edit", "share", "unshare"]},
    "Running a server": {"server": ["serve", "user", "backup"], "server_client": ["reserve", "unreserve"]},
}
"""For each heading of --help, its modules and their commands. A module defines command NAME as `NAME_command`."""
_MODULES = {name: module for section in _SECTIONS.values() for module, names in section.items() for name in names}
_MAX_DEFERRED_SIGNALS = 2


class _LazyGroup(click.Group):
    """A click group that imports a command's module only when the command is called."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would make it exit status 1, which means red
            raise StoppedBySignal(signal.SIGPIPE) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in _SECTIONS.items():
            commands = [self.get_command(ctx, name) for names in section.values() for name in names]
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:10}", each.get_short_help_str(200)) for each in commands if each])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"there is no command {cmd_name!r}; {suggest(cmd_name, _MODULES)}")
        command: click.Command = getattr(import_module(f"covey.cli.{_MODULES[cmd_name]}"), f"{cmd_name}_command")
        if ctx.resilient_parsing:
            from covey.cli.completion import add_completions

            add_completions(command)
        gc.freeze()
        gc.enable()
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="covey %(version)s")
def covey() -> None:
    """Run a matrix of commands and judge every result.

    \b
    Examples:
      covey init && covey run
      covey run -a cc=gcc,clang -a src='*.c' -- {cc} -c {src} -o {scratch}/a.o

    Exit status: 0 all green, 1 some red, 2 bad usage or suite, 3 covey could not go on, 128+N after signal N.
    """


def execute(arguments: list[str]) -> int:
    """Runs the command, prints the message of any error, and returns the exit status."""
    try:
        _stop_on_signals()
        _check_working_folder()
        if "_COVEY_COMPLETE" in os.environ:
            import_module("covey.cli.completion")  # it replaces click's scripts
        if "LC_CTYPE" in os.environ:
            import_module("covey.system.host").restore_locale(os.environb)  # for all that this process starts
        with explain_thread_failure():
            status = covey.main(arguments, "covey", standalone_mode=False)
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.flush()
        return int(status or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        with contextlib.suppress(OSError):
            error.show()
        return 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "covey"
        return _fail(f"{error.format_message().rstrip('.')} (see `{command} --help`)", status=2)
    except click.Abort:  # Ctrl-D at a question
        return _fail("no answer was given, so nothing was done", status=2)
    except CoveyError as error:
        return _fail(str(error), status=2 if isinstance(error, InputError) else 3)
    except SystemExit as exit:  # an MPI rank that was a worker
        return int(exit.code or 0)
    except StoppedBySignal as stop:
        return 128 + stop.number
    except OSError as error:
        return _fail(f"{error.strerror or error}" + (f": {error.filename!r}" if error.filename else ""), status=3)


def _check_working_folder() -> None:
    try:
        os.getcwd()
    except OSError:
        raise InputError("the current folder is gone; change to one that exists") from None


def _fail(message: str, status: int) -> int:
    with contextlib.suppress(OSError):  # the status says enough
        print(f"covey: {printable(message)}", file=sys.stderr)
    return status


class StoppedBySignal(BaseException):
    """Raised in the main thread when a signal stops the command."""

    def __init__(self, number: int) -> None:
        self.number = number


def _stop_on_signals() -> None:
    """Makes stop signals raise StoppedBySignal, so that unwinding the stack ends any child process."""

    def stop(number: int, _frame: object) -> None:
        raise StoppedBySignal(number)

    _set_handler(stop)


class DeferredSignals:
    """Holds stop signals back once it is armed, so that a run's reports are written. The third stops it anyway."""

    def __init__(self) -> None:
        self.armed = False
        self.received: list[int] = []
        _set_handler(self._on_signal)

    def _on_signal(self, number: int, _frame: object) -> None:
        self.received.append(number)
        if not self.armed or len(self.received) > _MAX_DEFERRED_SIGNALS:
            raise StoppedBySignal(self.received[0])


def _set_handler(handler: Callable[[int, object], None]) -> None:
    for number in STOP_SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, handler)
