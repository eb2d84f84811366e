"""Gives an isolated attempt its sandbox."""

import glob
import os
import re

from covey.files.inputs import THIS_HOST, checkout_of
from covey.model.attempt import Attempt
from covey.model.task import Task
from covey.model.text import to_bytes
from covey.protocol.slot import SlotConfig, StartTask
from covey.slot.workspace import Workspace
from covey.system.sandbox import Mount, Sandbox, system_alone, whole_host

_GPU_NODES = (b"/dev/nvidia*", b"/dev/kfd", b"/dev/dri")
_HINTS = {
    rb"Read-only file system": "it is isolated, so it can write only to /tmp and its own folders, such as {scratch}",
    rb"Network is unreachable|Temporary failure in name resolution|Could not resolve": (
        "it is isolated; `network = true` gives it the host's network"
    ),
    rb"Read-only file system \(os error 30\)": (
        'if that was cargo, commit Cargo.lock, and give the task `env.CARGO_TARGET_DIR = "{work}"`'
    ),
    rb"No such process|/proc/\d+": "it is isolated, so it can neither see nor signal the processes of others",
    rb"cannot find its program|No such file or directory in its sandbox": (
        "it is isolated, which hides a part of the host, such as /tmp; COVEY_VISIBLE names further paths to show"
    ),
}


def sandbox_of(task: Task, start: StartTask, config: SlotConfig, workspace: Workspace) -> Sandbox:
    """Returns the sandbox of a task whose folders have been made."""
    is_check_or_setup = not task.isolate  # which only a server isolates, and which have no field for the network
    has_network = task.network or is_check_or_setup
    if config.is_confined:
        mounts = system_alone(config.hidden_paths())
    else:
        mounts = whole_host((checkout_of(config.root, THIS_HOST), *config.mirrored), has_network)
    sandbox = Sandbox(mounts, has_network, config.is_confined)
    sandbox.add(os.path.dirname(config.environment[b"COVEY_METRICS"]), Mount.WRITE)
    for folder, is_writable in workspace.folders.items():
        sandbox.add(folder, Mount.WRITE if is_writable else Mount.READ)
    for folder in glob.glob(glob.escape(config.scratch_prefix) + b"service-*") if task.services else ():
        sandbox.add(folder, Mount.READ)  # for its sockets
    for node in (node for pattern in _GPU_NODES if start.gpus for node in glob.glob(pattern)):
        sandbox.add(node, Mount.DEVICE)
    if not config.is_confined:
        _add_what_is_the_users(sandbox, task, start)
    return sandbox


def _add_what_is_the_users(sandbox: Sandbox, task: Task, start: StartTask) -> None:
    """Adds what only a user's own host gives a task: the nodes of its device, and the build tree of its tests."""
    if start.device:
        sandbox.add(b"/dev", Mount.DEVICE)
        sandbox.add(b"/dev/shm", Mount.EMPTY)
    if task.runner and task.runner.has_build_tree:
        for path in (os.path.join(task.command.cwd, path) for path in task.runner.paths):
            if os.path.isdir(path):
                sandbox.add(path, Mount.WRITE)


def hints(record: Attempt, output: bytes) -> list[str]:
    """Returns notes on what isolation is likely to have caused or blurred, given the end of an attempt's output."""
    notes = []
    if record.signal:
        notes.append(f"it is isolated, so an exit with the status {128 + record.signal} would look like this signal")
    if record.verdict.red:
        said = to_bytes(record.reason) + output
        notes += [hint for pattern, hint in _HINTS.items() if re.search(pattern, said)]
    return notes
