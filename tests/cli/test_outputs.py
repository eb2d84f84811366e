"""What the command line prints and writes is whole, and is its own."""

import glob
import os
import re
import select
import subprocess

import pytest
from support import missing, read_entries, wait_until

import covey

REPORTS = ["--junit", "r.xml", "--json=r.jsonl", "--html", "r.html", "--trace", "r.json"]
FILES = ["r.xml", "r.jsonl", "r.html", "r.json"]


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_slow_reader_of_a_non_blocking_stream_gets_everything(project, stream):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    to_stderr = ["--trace", "-"] if stream == "stderr" else []
    fail = "yes | head -c 300000; echo the end; false"
    process = project.start("run", "-vv", "-a", "n=1..4", *to_stderr, "--", fail, **{stream: writer})
    wait_until(lambda: not select.select([], [writer], [], 0)[1])
    os.close(writer)
    with open(reader, "rb") as pipe:
        text = pipe.read().decode()
    assert project.finish(process).status == 1
    assert len(re.findall(r"(?m)^ +y$", text)) == 4 * 150_000
    assert "4 fail" in text.splitlines()[-1]


def test_a_pause_in_non_blocking_input_is_not_its_end(project):
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.write(writer, b"first\n")
    process = project.start("list", "-a", "n=@-", stdin=reader)
    wait_until(lambda: not select.select([reader], [], [], 0)[0])
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    os.write(writer, b"second\n")
    os.close(writer)
    os.close(reader)
    assert project.finish(process).out.split() == ["cmd[n=first]", "cmd[n=second]"]


@pytest.mark.parametrize(
    "command",
    [
        ["run", "absent.toml"],
        ["run", "--no-such-option"],
        ["run", "-j", "many"],
        ["run", "-q", "-v"],
        ["--no-such-option", "run"],
        ["report", "99"],
        ["report", "--metric", "absent"],
        ["watch", "--on", "nonsense"],
    ],
)
def test_no_older_report_stands_after_a_mistake(project, command):
    assert project.suite('tasks.t.run = "true"').covey("run", *REPORTS).status == 0
    assert all(map(os.path.getsize, FILES))
    assert project.covey(*command, *REPORTS).status == 2
    assert not any(map(os.path.getsize, FILES))


def test_a_file_that_is_no_report_or_is_not_named_as_one_survives_a_mistake(project):
    project.suite('tasks.t.run = "true"').covey("run", *REPORTS)
    project.write("pom.xml", '<?xml version="1.0"?><project/>')
    project.write("cases.jsonl", '{"id":"a","name":"a"}\n')
    before = {name: (project / name).read_bytes() for name in [*FILES, "covey.toml", "pom.xml", "cases.jsonl"]}
    project.refusal("run", "--html", "covey.toml", "--junit", "pom.xml", "--json", "cases.jsonl")
    project.refusal("run", "-j", "many", "--", "tool", *REPORTS)
    project.refusal("runs", *REPORTS)
    assert {name: (project / name).read_bytes() for name in before} == before


def test_a_report_goes_to_each_file_that_is_named_for_it(project):
    outcome = project.covey("run", "--json", "a", "--json", "b", "--", "true")
    assert (outcome.status, outcome.err) == (0, "")
    assert read_entries("a") == read_entries("b") != {}


def test_each_of_several_metrics_gets_its_best(project):
    project.run("-a", "n=1,2", "--", "echo up {n} >>{metrics}; echo down -{n} >>{metrics}")
    out = project.covey("report", "--metric", "up", "--metric", "down").out
    assert re.findall("Best.*", out) == ["Best (lowest): cmd[n=1] with up 1", "Best (lowest): cmd[n=2] with down -2"]


@pytest.mark.parametrize("step", ["-1h", "+1h"])
def test_a_step_of_the_wall_clock_changes_no_duration(project, step):
    libraries = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    if not libraries:
        missing("libfaketime")
    faked = {
        "LD_PRELOAD": libraries[0],
        "FAKETIME_TIMESTAMP_FILE": str(project.write("clock", "+0\n")),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "NO_FAKE_STAT": "1",
    }
    project.suite(f'tasks.a.run = "echo {step} >clock"\ntasks.b = {{ run = "true", needs = "a" }}')
    assert project.run("--trace", "r.json", env=os.environ | faked).status == 0
    assert 0 < covey.open_run().seconds < 600
    microseconds = [float(time) for time in re.findall(r'"ts":([-\d.e]+)', (project / "r.json").read_text())]
    assert len(microseconds) == 2
    assert all(0 <= time < 600e6 for time in microseconds)
