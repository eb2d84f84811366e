"""A damaged store or a full disk gives exit status 3, and never wrong bytes."""

import contextlib
import hashlib
import itertools
import os
import random
import sqlite3
import subprocess
import sys

import pytest
from msgspec import msgpack
from support import wait_until
from support.namespaces import unshare

import covey
from covey.store.database import with_checksum, without_checksum

pytestmark = pytest.mark.slow

BUILD_AND_TEST = """
    [tasks.build]
    run = "echo built >>log; echo 'exit 1' >{out}/t.sh; echo said"
    cache = true
    tools = []
    [tasks.test]
    run = "sh {needs.build}/t.sh"
"""


def stored_path(state, content):
    digest = hashlib.sha256(content).hexdigest()
    return state / "files" / digest[:2] / digest[2:]


def overwrite(path, content):
    path.chmod(0o644)
    path.write_bytes(content)


def alter(state, sql, *parameters):
    with contextlib.closing(sqlite3.connect(state / "store.sqlite")) as connection, connection:
        assert connection.execute(sql, parameters).rowcount


def is_refused_as_damaged(outcome):
    return outcome.status == 3 and "is damaged" in outcome.err


@pytest.mark.parametrize("content", [b"", b"exit 0\n"])
def test_a_cached_result_with_a_damaged_file_is_made_anew(project, content):
    project.suite(BUILD_AND_TEST).run()
    overwrite(stored_path(project / ".covey", b"exit 1\n"), content)
    assert project.run().verdicts == {"build": "pass", "test": "fail"}
    assert "is damaged" in project.covey("show", "build").out
    assert project.run().entries["build"]["cached"]
    assert project.log() == ["built", "built"]


def test_damaged_output_is_not_shown_and_the_next_run_mends_it(project):
    project.suite(BUILD_AND_TEST).run()
    alter(project / ".covey", "UPDATE contents SET data = ?", b"lied\n")
    shown = project.covey("show", "build", "--stdout")
    assert is_refused_as_damaged(shown)
    assert shown.out == ""
    assert not project.run().entries["build"]["cached"]
    assert project.stdout("build", "--run", "1") == b"said\n"


@pytest.fixture
def damaged_file(project):
    project.suite(BUILD_AND_TEST).run()
    overwrite(stored_path(project / ".covey", b"exit 1\n"), b"exit 0\n")


@pytest.mark.parametrize("command", [["show", "build", "--out", "got"], ["fetch", "1", "got"]])
def test_no_command_copies_a_damaged_file(project, damaged_file, command):
    assert is_refused_as_damaged(project.covey(*command))
    assert not [*(project / "got").rglob("t.sh")]


def test_python_cannot_read_a_damaged_file(damaged_file):
    with pytest.raises(covey.RunError, match="does not match its hash"):
        covey.open_run().result("build").read_file("t.sh")


def test_a_resume_gives_no_task_a_damaged_file(project, request):
    request.getfixturevalue("damaged_file")  # here, since pytest's variable would else be another for the resume
    project.suite(BUILD_AND_TEST.replace("sh {needs", "sh -e {needs"))
    assert is_refused_as_damaged(project.run("--resume"))


def test_a_file_that_is_damaged_during_the_run_reaches_no_task(project):
    path = stored_path(project / ".covey", b"exit 1\n")
    damage = f"""needs = "damage"\n[tasks.damage]\nneeds = "build"\nrun = "chmod u+w {path}; echo 'exit 0' >{path}" """
    outcome = project.suite(BUILD_AND_TEST + damage).run()
    assert is_refused_as_damaged(outcome)
    assert outcome.verdicts["test"] == "cancelled"


@pytest.fixture
def damaged_server(server, project):
    """A server on which an uploaded and a kept file of run 1 are damaged."""
    project.write("input", "uploaded\n")
    project.task('run = "cat input; echo made >{out}/f"\ninputs = "input"')
    overwrite(stored_path(server.state / "users/1", b"made\n"), b"fake\n")
    overwrite(stored_path(server.state / "users/1", b"uploaded\n"), b"replaced\n")
    return server


def test_a_server_hands_out_no_damaged_file(damaged_server, project):
    answer = damaged_server.http().get("/api/v1/runs/1/contents/" + hashlib.sha256(b"made\n").hexdigest())
    assert answer.status_code == 503
    assert "is damaged" in answer.json()["error"]
    assert is_refused_as_damaged(project.covey("show", "t", "--out", "got"))


def test_a_backup_copies_no_damaged_file(damaged_server, project):
    assert is_refused_as_damaged(project.covey("backup", "copy", "--state", damaged_server.state))


def test_a_server_takes_a_damaged_upload_anew(damaged_server, project):
    assert project.run().status == 0
    assert project.stdout("t") == b"uploaded\n"


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE results SET verdict = 'pass'",
        "UPDATE results SET verdict = 'pasz'",
        "UPDATE results SET attempts = CAST(replace(attempts, 'stdout', 'stdouz') AS BLOB)",
        "UPDATE results SET task = 7",
        "DELETE FROM results WHERE verdict = 'fail'",
        "UPDATE runs SET matrix = x'00', request = x'00'",
        "UPDATE runs SET started = 1e300",
    ],
)
def test_a_row_that_has_changed_gives_no_report(project, change):
    project.suite(BUILD_AND_TEST).run()
    alter(project / ".covey", change)
    assert is_refused_as_damaged(project.covey("report", "--json", "r.jsonl", "--html", "r.html"))
    assert not (project / "r.html").exists() or not (project / "r.html").read_bytes()


@pytest.mark.parametrize("size", [0, 14, 15, 40])
def test_a_reader_that_knows_of_no_checksum_sees_one_more_key(size):
    value = {f"key{number}": number for number in range(size)}
    stored = with_checksum(msgpack.encode(value), b"rest")
    seen = msgpack.decode(stored)
    assert seen.pop("crc")
    assert seen == value == msgpack.decode(without_checksum(stored, b"rest"))
    with pytest.raises(ValueError, match="checksum"):
        without_checksum(stored, b"test")


def test_random_damage_is_either_harmless_or_an_error_of_coveys(project):
    project.suite("axes.n.range = [1, 4]\n" + BUILD_AND_TEST.replace("echo said", "echo said {n}")).run()
    good = (project / ".covey/store.sqlite").read_bytes()
    used = [index for index, byte in enumerate(good) if byte]

    def read():
        run = covey.open_run(1)
        for write in (covey.write_json, covey.write_junit, covey.write_html, covey.write_trace):
            write(run, "report")
        return [(result.id, result.verdict, result.stdout, result.files()) for result in run.results()]

    truth = read()
    refusals = 0
    for seed in range(150):
        chance = random.Random(seed)
        damaged = bytearray(good)
        for index in chance.sample(used, 3):
            damaged[index] ^= 1 << chance.randrange(8)
        (project / ".covey/store.sqlite").write_bytes(damaged)
        try:
            assert read() == truth, seed
        except covey.CoveyError:
            refusals += 1
    assert 0 < refusals < 150


def test_no_flipped_bit_in_an_index_gives_one_task_the_row_of_another(project):
    project.suite('axes.n.range = [0, 2]\ntasks.t.run = "cat run; exit {n}"')
    for text in ("first", "second"):
        project.write("run", text)
        project.run()
    path = project / ".covey/store.sqlite"
    good = path.read_bytes()
    with contextlib.closing(sqlite3.connect(path)) as connection:
        ((size,),) = connection.execute("PRAGMA page_size")
        pages = [
            *connection.execute("SELECT rootpage FROM sqlite_master WHERE type = 'index' AND tbl_name = 'results'")
        ]
    readings = [
        lambda run: dict(run.counts),
        lambda run: [(result.id, result.stdout) for result in run.results()],
        lambda run: run.result("t[n=0]").stdout,
    ]
    truths = [read(covey.open_run(2)) for read in readings]
    used = [index for (page,) in pages for index in range((page - 1) * size, page * size) if good[index]]
    refusals = 0
    for index, bit in itertools.product(used, range(3)):
        path.write_bytes(good[:index] + bytes([good[index] ^ 1 << bit]) + good[index + 1 :])
        for read, truth in zip(readings, truths, strict=True):
            try:
                assert read(covey.open_run(2)) == truth, (index, bit)
            except (covey.CoveyError, KeyError):
                refusals += 1
    assert refusals


def test_a_sparse_file_stays_sparse(project):
    make = "truncate -s 64M {out}/disk; echo x >>{out}/disk; truncate -s 96M {out}/disk"
    project.suite(f'tasks.make.run = "{make}"\ntasks.use.run = "du -k {{needs.make}}/disk"').run()
    assert project.covey("show", "make", "--out", "got").status == 0
    content = bytes(64 << 20) + b"x\n" + bytes((32 << 20) - 2)
    assert int(project.stdout("use").split()[0]) < 4096
    for path in (project / "got/disk", stored_path(project / ".covey", content)):
        assert path.stat().st_blocks * 512 < 4 << 20
        assert path.read_bytes() == content


def test_clean_makes_room_on_a_disk_that_is_full_to_the_last_byte(project):
    script = """
        mount -t tmpfs -o size=8m none disk || exit
        export COVEY_STATE=disk/state
        "$@" run -q -- echo first >/dev/null
        "$@" run -q -a n=1..1000 -- 'head -c 20000 /dev/urandom' >/dev/null; echo "run $?"
        "$@" run -q -- echo last >/dev/null
        cat /dev/zero >disk/filler
        "$@" report 1 --junit disk/r.xml >/dev/null; echo "report $?"
        "$@" rm 2 >/dev/null; echo "rm $?"
        head -c 3000000 /dev/zero >disk/more; echo "room $?"
        cat /dev/zero >>disk/filler
        "$@" show cmd --run 1 --stdout
        "$@" clean --keep 0 >/dev/null; echo "clean $?"
    """
    os.mkdir("disk")
    command = [*unshare("-Urm"), "sh", "-c", script, "sh", sys.executable, "-m", "covey"]
    said = subprocess.run(command, capture_output=True, text=True)
    assert said.stdout.splitlines() == ["run 3", "report 3", "rm 0", "room 0", "first", "clean 0"], said.stderr
    assert "the disk is full" in said.stderr
    assert "Traceback" not in said.stderr


def test_a_run_that_is_writing_its_reports_is_not_removed(project):
    os.mkfifo("slow.xml")
    process = project.start("run", "--junit", "slow.xml", "--json", "r.jsonl", "--", "true")
    wait_until(lambda: (project / ".covey/running/1.reporting").exists())
    wait_until(lambda: not (project / ".covey/running/1").exists())
    assert "Removed 0 runs" in project.covey("clean", "--keep", "0").out
    assert "still writing its reports" in project.refusal("rm", "1")
    assert "</testsuites>" in (project / "slow.xml").read_text()
    assert project.finish(process).status == 0
    assert (project / "r.jsonl").read_text()
    assert "Removed 1 run" in project.covey("clean", "--keep", "0").out
