"""Globs, inputs and removal on trees with links, mounts, locked folders and great depth."""

import glob as pythons_glob
import os
import random
import stat
import subprocess
import sys

import pytest
from support.namespaces import unshare, without_privileges

import covey
from covey.client.snapshot import UploadedFileSystem
from covey.files.digests import DigestCache
from covey.files.inputs import InputFileSystem
from covey.files.manifest import ManifestBuilder
from covey.model.command import Command
from covey.model.task import JudgeSpec, Task
from covey.system.fs import remove_tree
from covey.system.walk import MAX_DEPTH, FileSystem, StoppableWalks, WalkStopped, glob


def make_deep(top, depth):
    os.mkdir(top)
    folder = os.open(top, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("d", dir_fd=folder)
        inner = os.open("d", os.O_RDONLY, dir_fd=folder)
        os.close(folder)
        folder = inner
    os.close(os.open("a.c", os.O_CREAT, dir_fd=folder))
    os.close(folder)


def link_all_to_all(project, count):
    for number in range(count):
        project.write(f"t/{number}/a.c", f"{number}\n")
        for other in range(count):
            (project / f"t/{number}/to{other}").symlink_to(f"../{other}")


def task_with(*inputs):
    return Task(
        "t",
        Command(argv=[b"true"], cwd=b"/"),
        JudgeSpec(),
        inputs=[os.fsencode(os.path.abspath(each)) for each in inputs],
    )


class RecordingFileSystem(FileSystem):
    """Records each folder that is read."""

    def __init__(self):
        self.read = []

    def entries(self, folder):
        self.read.append(folder)
        return super().entries(folder)


@pytest.mark.parametrize("seed", range(5))
def test_without_links_a_glob_finds_what_pythons_does(project, seed):
    rng = random.Random(seed)
    for _ in range(40):
        folders = rng.choices(["a", "b", ".h", "é"], k=rng.randrange(4))
        project.write(os.path.join(*folders, rng.choice(["x.c", "y.h", ".z.c", "[x].c"])))
    for _ in range(300):
        parts = rng.choices(["*", "**", "a", "?", "[ab]", ".*", "*.c", "x.c", ".", "[[]x].c"], k=rng.randint(1, 4))
        pattern = rng.choice(["", f"{project.folder}/"]) + "/".join(parts) + rng.choice(["", "", "/"])
        # Python takes FILE/** and MISSING/** to match themselves.
        expected = {path for path in pythons_glob.glob(pattern, recursive=True) if os.path.exists(path)}
        spell = os.path.normpath if pattern.count("**") > 1 else str  # with **/./** Python spells a file in many ways
        found = map(os.fsdecode, glob(os.fsencode(pattern)).paths)
        assert {*map(spell, found)} == {*map(spell, expected)}, pattern


def test_a_folder_is_read_once_and_goes_by_its_path_without_links(project):
    link_all_to_all(project, 8)
    project.write("t/z/deep/er/b.c")
    (project / "t/a-link").symlink_to("z/deep/er")
    project.write("elsewhere/c.c")
    (project / "t/out").symlink_to("../elsewhere")
    (project / "t/out2").symlink_to("../elsewhere")
    (project / "t/loop").symlink_to("loop")
    expected = [*(b"t/%d/a.c" % number for number in range(8)), b"t/out/c.c", b"t/z/deep/er/b.c"]
    for pattern in (b"t/**/*.c", b"t/*/**/*.c", b"t/**/**/*.c"):
        files = RecordingFileSystem()
        assert glob(pattern, files=files).paths == expected
        assert len(files.read) <= 13 * pattern.count(b"**")


def test_a_walk_ends_at_the_next_folder_once_it_must_stop(project):
    link_all_to_all(project, 5)
    files = RecordingFileSystem()
    with StoppableWalks(lambda: len(files.read) >= 2), pytest.raises(WalkStopped):
        glob(b"t/**/*.c", files=files)
    assert len(files.read) == 2


def test_a_task_whose_inputs_are_being_read_at_a_stop_is_cancelled(project, monkeypatch):
    link_all_to_all(project, 5)
    control = covey.Control()
    read = []

    def entries(self, folder):
        read.append(folder)
        control.stop()
        return FileSystem.entries(self, folder)

    monkeypatch.setattr(InputFileSystem, "entries", entries)
    project.suite('tasks.t = { run = "touch ran", inputs = "t/**/*.c", cache = true, tools = [] }')
    (result,) = covey.run(control=control).results()
    assert (result.verdict, result.attempts, len(read)) == ("cancelled", 0, 1)
    assert not (project / "ran").exists()


@pytest.mark.parametrize("pattern", ["t/**/*.sh", "t/*/*.sh", "t/*/run.sh"])
def test_a_folder_that_a_glob_cannot_read_is_a_mistake_unless_it_is_excluded(project, pattern):
    project.write("t/a/run.sh")
    project.write("t/b/run.sh").parent.chmod(0)
    suite = 'axes.f = {{ glob = "{}"{} }}\ntasks.t.run = "sh {{f}}"'
    refused = project.suite(suite.format(pattern, "")).covey("list", launcher=without_privileges())
    project.suite(suite.format(pattern, ', exclude = "t/b/*"'))
    ids = project.ids(launcher=without_privileges())
    (project / "t/b").chmod(0o755)
    assert refused.status == 2
    assert "cannot read t/b" in refused.err
    assert "Permission denied" in refused.err
    assert ids == ["t[f=t/a/run.sh]"]


@pytest.mark.parametrize("inputs", ["t/**/*.c", "t", "t/b/x.c"])
def test_inputs_that_cannot_be_read_are_not_cached(project, inputs):
    project.write("t/a/x.c")
    project.write("t/b/x.c").parent.chmod(0)
    project.launcher = without_privileges()
    project.task(f'run = "true"\ninputs = "{inputs}"\ncache = true\ntools = []')
    again = project.run()
    (project / "t/b").chmod(0o755)
    assert not again.only["cached"]
    assert f"not used: cannot read {project / 't/b'}" in project.covey("show", "t").out


def test_a_tree_that_is_too_deep_is_refused_and_can_be_removed(project):
    make_deep("deep", 3000)
    try:
        assert f"more than {MAX_DEPTH} folders deep" in project.refusal("list", "-a", "f=**/*.c")
        assert project.task('run = "true"\ninputs = "deep"\ncache = true\ntools = []').status == 0
        assert f"more than {MAX_DEPTH} folders deep" in project.covey("show", "t").out
    finally:
        remove_tree(b"deep")
    assert not os.path.lexists("deep")


@pytest.mark.parametrize("inputs", ["t", "t/**/*.c"])
def test_the_cache_sees_a_link_turn_to_another_input(project, inputs):
    link_all_to_all(project, 12)
    project.task(f'run = "grep 1 t/0/to1/a.c"\ninputs = "{inputs}"\ncache = true\ntools = []')
    assert project.run().only["cached"]
    (project / "t/0/to1").unlink()
    (project / "t/0/to1").symlink_to("../2")
    assert project.run().only["verdict"] == "fail"


@pytest.mark.slow
@pytest.mark.parametrize("inputs", ['"t"', '"t/**/*.c"', '["t/0/to1/a.c", "t"]'])
def test_a_shipped_folder_is_there_by_each_of_its_paths(project, inputs):
    link_all_to_all(project, 12)
    project.task(f'run = "cat t/0/to1/to2/to11/a.c t/0/to1/a.c"\ninputs = {inputs}', "--ship")
    assert project.stdout("t") == b"11\n1\n"


def test_a_servers_snapshot_has_the_links_of_the_clients_disk(project):
    link_all_to_all(project, 12)
    (project / "t/dangling").symlink_to("nowhere")
    root = os.fsencode(project.folder)
    files, _ = ManifestBuilder({}).build_for_device(task_with("t"), [root])
    assert sum(stat.S_ISREG(file.mode) for file in files) == 12
    snapshot = UploadedFileSystem(b"/state", files)
    assert ManifestBuilder({}, snapshot).build_for_device(task_with("t"), [root])[0] == files
    on_disk = DigestCache(lambda: False, InputFileSystem()).digest(root + b"/t", {})
    assert DigestCache(lambda: False, snapshot).digest(root + b"/t", {}) == on_disk
    for pattern in (b"/t/**/*.c", b"/t/3/*/to4/a.c", b"/t/d*"):
        assert snapshot.glob(root + pattern) == InputFileSystem().glob(root + pattern) != []


def test_removal_follows_no_link_and_opens_what_is_locked(project):
    project.write("kept/file")
    project.write("tree/locked/deeper/file")
    (project / "tree/link").symlink_to("../kept")
    (project / "tree/locked/deeper").chmod(0o500)
    (project / "tree/locked").chmod(0)
    code = "from covey.system.fs import remove_tree; remove_tree(b'tree')"
    subprocess.run([*without_privileges(), sys.executable, "-c", code], check=True)
    assert os.listdir() == ["kept"]
    assert os.listdir("kept") == ["file"]


@pytest.mark.parametrize(
    "mount",
    [
        "mkdir -p {scratch}/a/m; mount --bind {root}/data {scratch}/a/m",
        "mount --bind {root}/data {scratch}",
        "touch {scratch}/f; mount --bind {root}/data/file {scratch}/f",
        "mkdir {out}/m; mount --bind {root}/data {out}/m",
    ],
)
def test_what_a_task_has_left_mounted_is_neither_removed_nor_changed(project, mount):
    project.write("data/file", "precious")
    project.write("data/inner/file").parent.chmod(0o555)
    project.suite(f'tasks.t.run = "{mount}"')
    script = '"$@" run; "$@" show t; "$@" clean; echo "clean: $?"'
    command = [*unshare("-Urm"), "sh", "-c", script, "sh", sys.executable, "-m", "covey"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (project / "data/file").read_text() == "precious"
    assert os.listdir("data/inner") == ["file"]
    assert stat.S_IMODE(os.stat("data/inner").st_mode) == 0o555
    assert "something is mounted there" in done.stdout
    assert "something is mounted there" in done.stderr
    assert "clean: 3" in done.stdout
    assert project.covey("clean").status == 0  # the mount has gone with its namespace
