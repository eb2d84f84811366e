"""What a server makes of an upload must be what the client has."""

import datetime
import glob
import json
import os
import random
from pathlib import Path

import pytest

import covey
from covey.client.bundle import SuiteBundle, make_bundle, unpack
from covey.client.snapshot import UploadedFileSystem, other_names
from covey.model.attempt import FileEntry
from covey.model.request import RunOptions, RunRequest, Selection
from covey.suite.reader import NotRecorded, SourceReader
from covey.suite.suite import source_of
from covey.system.ipc import pack


def through_a_bundle(suite):
    bundle, plan = make_bundle(suite, RunRequest(source_of(suite), Selection()), None, RunOptions())
    return unpack(pack(bundle), SuiteBundle), plan


def tasks_of(plan):
    return [*map(plan.task, plan.matrix.positions())]


def test_globs_match_in_a_snapshot_what_they_match_on_the_disk(project):
    rng = random.Random(1)
    names = ["a", "b.c", ".d", "[e]", "a b"]
    for _ in range(40):
        path = project / "/".join(rng.choices(names, k=rng.randint(1, 3)))
        if not any(each.is_file() for each in path.parents) and not path.is_dir():
            project.write(path)
    every = [*project.folder.parents, project.folder, *project.folder.rglob("*")]
    snapshot = UploadedFileSystem(b"", [FileEntry(os.fsencode(path), path.stat().st_mode) for path in every])
    found = 0
    for _ in range(1500):
        parts = rng.choices(["*", "**", "*.c", "a", ".*", "?", "[[]e]", "a*"], k=rng.randint(1, 3))
        pattern = os.fsencode(f"{project.folder}/{'/'.join(parts)}{rng.choice(['', '', '/'])}")
        expected = {path for path in glob.glob(pattern, recursive=True) if os.path.exists(path)}
        assert {*snapshot.glob(pattern)} == expected, pattern
        found += bool(expected)
    assert found > 500


def test_a_bundle_makes_the_same_tasks_and_reads_nothing(project):
    project.write("list", "x\ny\n")
    project.write(os.fsdecode(b"caf\xe9.c"))
    suite = covey.Suite().axis("a", [3.10, True, Path("p"), datetime.date(2020, 1, 2), {"name": "n", "range": [1]}])
    suite.axis("b", range(1, 9, 4)).axis("c", lines="list").axis("d", glob="*.c")
    suite.axis("e", command="echo ran >>log; echo {c}").task("t", run=["echo", "{a}", "{b}", "{d.abs}", "{e}"])
    project.suite('axes.n = [3.10, 0x10, 1_000, 1e-5]\ntasks.t = { run = "echo {n}", exit = [0x0] }')
    pairs = [through_a_bundle(each) for each in (suite, covey.load())]
    assert len(project.log()) == 2
    for path in project.folder.iterdir():
        path.unlink()
    assert all(tasks_of(bundle.plan()) == tasks_of(plan) for bundle, plan in pairs)
    assert project.log() == []


def test_a_bundle_without_a_sources_answer_runs_no_command(project):
    bundle, _ = through_a_bundle(covey.Suite().axis("e", command="echo one").task("t", run="echo {e}"))
    bundle.suite = bundle.suite.replace(b'"echo one"', b'"echo ran >>log"')
    with pytest.raises(NotRecorded):
        bundle.plan()
    assert project.log() == []


def test_a_bundle_keeps_each_answer_under_the_key_that_releases_expect(project):
    project.write("list", "x")
    suite = covey.Suite().axis("a", glob="l*").axis("b", lines="list").axis("c", command=["echo", "y"])
    bundle, _ = through_a_bundle(suite.task("t", run="echo {a} {b} {c}"))
    answers = dict(json.loads(bundle.suite)[-1]["table"])
    assert answers == {"glob l*": ["list"], "lines list": ["x"], "output [b'echo', b'y']": ["y", ""]}


def test_a_reader_has_no_method_that_a_servers_reader_could_fail_to_override():
    assert [name for name in vars(SourceReader) if not name.startswith("__")] == ["read"]


def test_of_other_files_only_the_names_are_sent(project):
    for name in ("sent", "dir/other", ".env", ".git/config"):
        project.write(name, "content")
    root = os.fsencode(project.folder)
    names = other_names(root, [FileEntry(root + b"/sent", 0)])
    assert [file.path.removeprefix(root) for file in names] == [b"/.git", b"/.env", b"/dir", b"/dir/other"]
    assert not any(file.digest for file in names)
