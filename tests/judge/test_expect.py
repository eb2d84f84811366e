"""Exit statuses and expected files."""

import random
import re

import pytest

from covey.judge.diff import unified_diff


@pytest.mark.parametrize(
    ("script", "fields", "verdict", "reason"),
    [
        ("exit 3", "", "fail", "exit status 3"),
        ("exit 3", "exit = [0, 3]", "pass", ""),
        ("exit 0", "exit = [1]", "fail", "exit status 0, which `exit` does not list"),
        ("exit 77", "exit = { 0 = 'pass', 77 = 'skip' }", "skip", "exit status 77"),
        ("exit 9", "exit = 'any'", "pass", ""),
        ("exit 127", "exit = 'any'", "error", "exit status 127: a command was not found"),
        ("exit 126", "xfail = 'x'", "error", "exit status 126: a command could not be run"),
        ("kill -SEGV $$", "exit = 'any'", "fail", "killed by SIGSEGV"),
        ("sh -c 'kill -ABRT $$'; true", "exit = 'any'", "fail", "killed by SIGABRT (exit status 134)"),
        ("false", "xfail = 'known'", "xfail", "known"),
        ("true", "xfail = 'known'", "xpass", "passed, but is marked xfail: known"),
        ("sleep 99", "xfail = 'known'\ntimeout = '200ms'", "timeout", "still running after 200ms"),
        ("false", "skip = 'not today'", "skip", "not today"),
        ("mkdir once && false", "retries = 2", "fail", "exit status 1"),
        ("! mkdir once || exit 4", "retries = 2", "flaky", "passed on attempt 2, after: exit status 4"),
        (
            "! mkdir once || sleep 99",
            "retries = 1\ntimeout = 2",
            "flaky",
            "passed on attempt 2, after: still running after 2s",
        ),
        (
            "mkdir once || exit 77; false",
            "retries = 1\nexit = { 77 = 'skip' }",
            "fail",
            "exit status 1; attempt 2 skipped itself",
        ),
    ],
)
def test_an_exit_status_gives_this_verdict(project, script, fields, verdict, reason):
    task = project.task(f'run = "{script}"\n{fields}').only
    assert (task["verdict"], task["reason"]) == (verdict, reason)


@pytest.mark.parametrize(
    ("output", "expected", "fields", "verdict"),
    [
        (b"a\n", b"a\n", "", "pass"),
        (b"a\n", b"b\n", "", "fail"),
        (b"a\n", b"", "", "fail"),
        (b"", b"a\n", "", "fail"),
        (b"a\n\n", b"a\n", "", "fail"),
        (b"a \n", b"a\n", "", "fail"),
        (b"\xff\n", b"\xfe\n", "scrub = [['x', 'y']]", "fail"),
        (b"\xc3\xa9\nb\n", b"\xef\xbb\xbf\xc3\xa9\r\nb", "", "pass"),
        (b"a\n", b"a\r\n", "exact = true", "fail"),
        (b"a\n", b"a", "exact = true", "fail"),
        (b"a", b"a", "exact = true", "pass"),
        (b"at 0x1f\n", b"at 0xaa\n", "scrub = [['0x[0-9a-f]+$', 'P']]", "pass"),
        (b"warning: x\na\n", b"a\nwarning: y\n", "loose = ['^warning']", "near"),
        (b"warning: x\nb\n", b"a\n", "loose = ['^warning']", "fail"),
        (b"warning: x\na\n", b"a\n", "loose = ['^warning']\nxfail = 'x'", "xfail"),
        (b"a\n", None, "", "new"),
        (b"a\n", None, "xfail = 'x'", "new"),
        (b"", None, "", "pass"),
    ],
)
def test_output_beside_its_expected_file_gives_this_verdict(project, output, expected, fields, verdict):
    project.write("output", output)
    if expected is not None:
        project.write("expected", expected)
    assert project.task(f"run = ['cat', 'output']\nexpect = 'expected'\n{fields}").only["verdict"] == verdict


def test_right_output_does_not_excuse_a_bad_status(project):
    project.write("expected", "a\n")
    assert project.task("run = 'echo a; exit 1'\nexpect = 'expected'").only["verdict"] == "fail"


def test_an_expected_file_that_cannot_be_read_is_an_error(project):
    project.write("expected/file")
    assert project.task("run = 'true'\nexpect = 'expected'").only["verdict"] == "error"


def test_a_link_to_no_expected_file_is_an_error(project):
    (project / "expected").symlink_to("gone")
    assert project.task("run = 'true'\nexpect = 'expected'").only["verdict"] == "error"


def test_merged_output_keeps_its_order_and_scratch_reads_the_same(project):
    project.write("expected", "1\n2\n{scratch}\n")
    fields = "run = 'echo 1; echo 2 >&2; pwd'\ncwd = '{scratch}'\nexpect = 'expected'\n"
    assert project.task(fields + "output = 'merged'").only["verdict"] == "pass"
    assert project.task(fields).only["verdict"] == "fail"


def test_the_first_expected_file_that_exists_decides(project):
    project.write("right", "right\n")
    project.write("own/special", "special\n")
    project.write("own/stale", "old\n")
    for cc in ("buggy", "fixed", "worse"):
        project.write(f"wrong/{cc}", "wrong\n")
    project.suite("""
        [axes]
        cc = [
          { name = "plain", says = "right" }, { name = "special", says = "special" },
          { name = "stale", says = "right" }, { name = "buggy", says = "wrong" },
          { name = "fixed", says = "right" }, { name = "worse", says = "other" },
        ]
        [tasks.t]
        run = "echo {cc.says}"
        expect = [{ xfail = "wrong/{cc}" }, "own/{cc}", "right"]
    """)
    assert list(project.run().verdicts.values()) == ["pass", "pass", "fail", "xfail", "xpass", "fail"]


def test_a_third_output_differs_from_the_known_wrong_one(project):
    project.write("wrong", "a\n")
    task = project.task("run = 'echo b'\nexpect = [{ xfail = 'wrong' }, 'missing']").only
    assert (task["verdict"], task["reason"]) == ("fail", "output differs from wrong")


def test_known_wrong_output_does_not_excuse_a_crash(project):
    project.write("wrong", "a\n")
    assert project.task("run = 'echo a; kill -SEGV $$'\nexpect = [{ xfail = 'wrong' }]").only["verdict"] == "fail"


@pytest.mark.parametrize("expected", ["a \nb\n", "a\nb\n\n", "a\rb\r"])
def test_a_difference_that_cannot_be_seen_is_named(project, expected):
    project.write("expected", expected)
    task = project.task("run = 'echo a; echo b'\nexpect = 'expected'").only
    assert (task["verdict"], task["reason"]) == (
        "fail",
        "output differs from expected only in white space or line ends",
    )


@pytest.mark.parametrize("script", ["echo 41 | tee right", "echo 42 | tee right", "rm right", "echo 41 | tee nearer"])
def test_a_task_that_changes_its_expected_file_is_an_error(project, script):
    project.write("right", "42\n")
    task = project.task(f"run = '{script}'\nexpect = ['nearer', 'right']\nxfail = 'known'").only
    assert task["verdict"] == "error"
    assert "was changed while it ran" in task["reason"]


def test_a_task_may_make_its_expected_file_in_its_own_folder(project):
    assert project.task("run = 'echo 41 | tee {scratch}/right'\nexpect = '{scratch}/right'").only["verdict"] == "pass"


def test_silent_tasks_of_which_none_has_an_expected_file_get_a_warning(project):
    project.write("right/a")
    suite = "axes.p = ['a', 'b']\n[tasks.t]\nrun = 'true'\nexpect = '%s/{p}'"
    assert "no task of t has an expected file such as rihgt/" in project.suite(suite % "rihgt").run().out
    assert "warning" not in project.suite(suite % "right").run().out


def test_an_expected_file_that_was_rewritten_before_a_timeout_is_an_error_and_no_retry_passes(project):
    project.write("f.out", "hi\n")
    fields = (
        'run = "grep -q no f.out || { echo no >f.out; sleep 99; }; echo no"\ntimeout = 1\nexpect = "f.out"\nretries = 1'
    )
    task = project.task(fields.replace("{ ", "{{ ").replace(" }", " }}")).only
    assert (task["verdict"], task["attempts"]) == ("error", 1)


def test_a_rewrite_of_the_expected_file_that_restores_its_time_is_an_error(project):
    project.write("f.out", "hi\n")
    task = project.task('run = "touch -r f.out t; echo no >f.out; touch -r t f.out; echo no"\nexpect = "f.out"').only
    assert task["verdict"] == "error"


def test_a_chmod_of_the_expected_file_is_no_rewrite(project):
    project.write("f.out", "hi\n")
    assert project.task('run = "chmod 600 f.out; echo hi"\nexpect = "f.out"').only["verdict"] == "pass"


@pytest.mark.parametrize("seed", range(40))
def test_a_cut_diff_accounts_for_every_line(seed):
    rng = random.Random(seed)
    old = [b"%d\n" % n for n in range(rng.choice([5, 450, 2500]))]
    rate = rng.choice([0.002, 0.3, 1])
    new = [b"first\n", *(b"x" + line if rng.random() < rate else line for line in old)][: rng.choice([1, 300, 9999])]
    lines = unified_diff([b"".join(old)], [b"".join(new)], 0, b"f").decode().splitlines()
    assert len(lines) <= 401
    assert "+first" in lines
    start = max(at for at, line in enumerate(lines) if line.startswith("@@"))
    old_start, old_size, new_start, new_size = map(int, re.findall(r"\d+", lines[start]))
    marks = [line[0] for line in lines[start + 1 :]]
    assert (old_size, new_size) == (marks.count(" ") + marks.count("-"), marks.count(" ") + marks.count("+"))
    rest = old[old_start + old_size - 1 :], new[new_start + new_size - 1 :]
    if lines[-1].startswith("[covey"):
        assert [*map(int, re.findall(r"\d+", lines[-1].replace(",", "")))] == [*map(len, rest)]
    else:
        assert rest[0] == rest[1]
