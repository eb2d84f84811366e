"""Finds the folders that a runner's tests need at their original paths: a build tree, and its sources."""

import contextlib
import os
import re
from collections.abc import Iterable

from covey.files.inputs import THIS_HOST, checkout_of, is_within
from covey.model.task import Task

_SOURCES = re.compile(rb"(?m)^CMAKE_HOME_DIRECTORY:\w+=(/.*?)\r?$")


def needs_original_paths(task: Task) -> bool:
    return bool(task.runner and task.runner.has_build_tree and not task.command.work)


def build_folders(task: Task, checkout: bytes) -> list[bytes]:
    """Returns what such a task needs besides the checkout: CMake's whole tree with its sources, or else its paths."""
    assert task.runner
    found = []
    for word in task.runner.paths:
        path = folder = os.path.normpath(os.path.join(task.command.cwd, word))
        while folder != b"/" and not os.path.isfile(folder + b"/CMakeCache.txt"):
            folder = os.path.dirname(folder)
        found.append(path if folder == b"/" else folder)
        with contextlib.suppress(OSError), open(folder + b"/CMakeCache.txt", "rb") as file:
            found += [sources for sources in _SOURCES.findall(file.read()) if not is_within(sources, checkout)]
    return found


def mirrored_folders(root: bytes, tasks: Iterable[Task]) -> list[bytes]:
    """Returns the folders that a worker must show at their own paths for these tasks. None is within another."""
    checkout = checkout_of(root, THIS_HOST)
    paths = {
        path for task in filter(needs_original_paths, tasks) for path in (checkout, *build_folders(task, checkout))
    }
    folders = {path if os.path.isdir(path) else os.path.dirname(path) for path in paths if os.path.exists(path)}
    return sorted(each for each in folders if not any(is_within(each, other) for other in folders - {each}))
