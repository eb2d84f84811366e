"""The keys of a suite, for type checkers."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

Path = str | os.PathLike[str]
Word = Path | int | float
Time = float | str


class AxisSource(TypedDict, total=False):
    glob: Path | Sequence[Path]
    range: Sequence[int | str]
    lines: Path
    command: str | Sequence[Word]
    exclude: Word | Sequence[Word]
    json: bool
    optional: bool
    default: Word | Sequence[Word]


class CheckFields(TypedDict, total=False):
    env: Mapping[str, Word]
    cwd: Path
    timeout: Time
    inputs: Path | Sequence[Path]
    labels: Mapping[str, Word | Sequence[Word]] | str | Sequence[str]


class TaskFields(TypedDict, total=False):
    run: str | Sequence[Word]
    env: Mapping[str, Word]
    cwd: Path
    over: str | Sequence[str]
    stdin: Path | Sequence[Path]
    timeout: Time | Literal[False]
    grace: Time
    exit: int | Sequence[int] | Mapping[int, str] | Literal["any"]
    expect: Path | Sequence[Path | Mapping[str, Path]] | Literal[False]
    output: Literal["stdout", "merged"]
    exact: bool
    scrub: Sequence[Sequence[str]]
    loose: str | Sequence[str]
    results: Mapping[str, Any] | Literal[False]
    skip: str | bool
    xfail: str | bool
    rules: Sequence[Mapping[str, Any]]
    retries: int
    needs: str | Sequence[str]
    inputs: Path | Sequence[Path]
    tools: Path | Sequence[Path]
    cache: bool
    metrics: Mapping[str, str | Literal[True]] | Literal[False]
    cpus: int | str
    memory: int | str
    gpus: int | str
    labels: Mapping[str, Word | Sequence[Word]] | str | Sequence[str]
    rerun: bool
    device: str | Literal[False]
    where: Literal["host", "device"]
    gang: Mapping[str, Any] | Literal[False]
    services: str | Sequence[str]


class ServiceFields(TypedDict, total=False):
    run: str | Sequence[Word]
    bundle: Path
    bundle_id: str
    args: Sequence[Word]
    ready: str | Sequence[str]
    failed: str | Sequence[str]
    timeout: Time
    grace: Time
    env: Mapping[str, Word]
    cwd: Path
    inputs: Path | Sequence[Path]
    where: Literal["host", "device"]
