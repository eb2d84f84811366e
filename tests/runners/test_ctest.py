"""CTest's suites, each judged by ctest itself too."""

import os
import signal

import pytest
from support import missing, require, wait_until
from support.runners import CTEST_VERDICTS, configure, ctests_own, entry, verdicts

from covey.runners.ctest import cmake_regex

pytestmark = pytest.mark.slow


def sh(name, script, properties=""):
    lines = f"add_test(NAME [=[{name}]=] COMMAND sh -c [=[{script}]=])\n"
    return lines + (f"set_tests_properties([=[{name}]=] PROPERTIES {properties})\n" if properties else "")


def run(project, *arguments):
    return project.run("--tests", "ctest=build", *arguments)


PROPERTIES = [
    sh("plain", "true"),
    sh("status", "exit 3"),
    sh("status-127", "exit 127", "WILL_FAIL ON"),
    sh("signal", "kill -SEGV $$", "WILL_FAIL ON"),
    sh("will-fail-but-passes", "true", "WILL_FAIL ON"),
    sh("pass-ignores-status", "echo fine; exit 1", "PASS_REGULAR_EXPRESSION fine"),
    sh("pass-missing", "echo other", 'PASS_REGULAR_EXPRESSION "fine;good"'),
    sh("pass-on-stderr", "echo good >&2", 'PASS_REGULAR_EXPRESSION "fine;good"'),
    sh("pass-then-signal", "echo fine; kill -ABRT $$", "PASS_REGULAR_EXPRESSION fine"),
    sh("fail-outranks-pass", "echo fine bad", "PASS_REGULAR_EXPRESSION fine FAIL_REGULAR_EXPRESSION bad"),
    sh("fail-inverted", "echo bad", "FAIL_REGULAR_EXPRESSION bad WILL_FAIL ON"),
    sh("dot-spans-lines", "echo a; echo b", "PASS_REGULAR_EXPRESSION ^a.b"),
    sh("dollar-is-the-end", "echo a", "PASS_REGULAR_EXPRESSION a$"),
    sh("last-line-is-ended", "printf a", "PASS_REGULAR_EXPRESSION a$"),
    sh("caret-is-the-start", "echo a; echo b", "PASS_REGULAR_EXPRESSION ^b"),
    sh("crlf", r"printf 'a\r\nb'", "PASS_REGULAR_EXPRESSION a.b"),
    sh("nul", r"printf 'a\0bad'", "FAIL_REGULAR_EXPRESSION bad"),
    sh("no-digit-class", "echo 7", r"PASS_REGULAR_EXPRESSION [=[\d]=]"),
    sh("no-counts", "echo aa", "PASS_REGULAR_EXPRESSION [=[a{2}]=]"),
    sh("far-in", "seq 700000; echo bad; seq 700000", "FAIL_REGULAR_EXPRESSION bad"),
    sh("late-output", "(sleep 0.3; echo bad) & exit 0", "FAIL_REGULAR_EXPRESSION bad"),
    sh("skip-status", "exit 77", "SKIP_RETURN_CODE 77 WILL_FAIL ON"),
    sh("skip-output", "echo SKIP; exit 1", "SKIP_REGULAR_EXPRESSION SKIP"),
    sh("skip-then-signal", "echo SKIP; kill -ABRT $$", "SKIP_REGULAR_EXPRESSION SKIP"),
    sh("timeout", "exec sleep 9", "TIMEOUT 0.5 WILL_FAIL ON"),
    sh("after-match", "echo up; exec sleep 3", 'TIMEOUT 60 TIMEOUT_AFTER_MATCH "0.3;up"'),
    sh("after-match-longer", "echo up; sleep 2", 'TIMEOUT 1.5 TIMEOUT_AFTER_MATCH "60;up"'),
    sh("disabled", "false", "DISABLED ON"),
    sh("required", "true", "REQUIRED_FILES absent"),
    sh("folder", "test -e CMakeLists.txt", "WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}"),
    sh("no-folder", "true", "WORKING_DIRECTORY /no/such/folder"),
    sh(
        "env",
        'test "$A.$B.$C.${HOME-none}" = "x:1.2y.3.none"',
        'ENVIRONMENT "A=1;B=2;C=3" ENVIRONMENT_MODIFICATION "A=path_list_prepend:x;B=string_append:y;C=set:4;C=reset:;HOME=unset:"',
    ),
    sh("bad-env", "true", "ENVIRONMENT_MODIFICATION A=nonsense:1"),
    sh("many-cores", "true", "PROCESSORS 999"),
    sh("odd [name], a::b", "true"),
    sh("after-a-failure", "true", "DEPENDS status"),
    sh("bad-setup", "false", "FIXTURES_SETUP bad"),
    sh("uses-bad", "true", "FIXTURES_REQUIRED bad"),
    sh("cleans-bad", "true", "FIXTURES_CLEANUP bad"),
    sh("skipping-setup", "exit 77", "FIXTURES_SETUP skips SKIP_RETURN_CODE 77"),
    sh("uses-skipping", "true", "FIXTURES_REQUIRED skips"),
    "add_test(NAME no-program COMMAND absent-program)\n",
    "add_test(NAME no-shebang COMMAND ${CMAKE_SOURCE_DIR}/bare)\n",
]


def test_every_property_gives_ctests_own_verdict(project):
    project.write("bare", "true\n", executable=True)
    configure(project, "".join(PROPERTIES))
    ours = verdicts(run(project, "-j4"))
    theirs = ctests_own("build")
    assert len(theirs) == len(ours) == len(PROPERTIES)
    assert {name: (ours[name], word) for name, word in theirs.items() if ours[name] not in CTEST_VERDICTS[word]} == {}


FIXTURE = (
    sh("down", "echo down >>../log", "FIXTURES_CLEANUP db")
    + sh("use", "echo use >>../log; false", "FIXTURES_REQUIRED db")
    + sh("up", "echo up >>../log", "FIXTURES_SETUP db")
    + sh("other", "true", "LABELS quick")
)


@pytest.mark.parametrize("selection", [["-k", "use"], ["--failed"]])
def test_selecting_a_test_brings_its_fixtures(project, selection):
    configure(project, FIXTURE)
    run(project)
    project.log()
    assert verdicts(run(project, *selection)) == {"up": "pass", "use": "fail", "down": "pass"}
    assert project.log() == ["up", "use", "down"]


def test_labels_go_through_args(project):
    configure(project, FIXTURE)
    assert verdicts(run(project, "--", "-L", "quick")) == {"other": "pass"}


@pytest.mark.parametrize("cleanup", ["kill $(cat pid); while kill -0 $(cat pid); do sleep 0.05; done", "true"])
def test_a_daemon_of_a_setup_lives_until_its_cleanup_or_the_runs_end(project, cleanup):
    tests = sh("up", "sleep 99 >/dev/null 2>&1 & echo $! >pid", "FIXTURES_SETUP db")
    tests += "".join(sh(f"use{n}", "kill -0 $(cat pid)", "FIXTURES_REQUIRED db") for n in range(4))
    configure(project, tests + sh("down", cleanup, "FIXTURES_CLEANUP db TIMEOUT 30"))
    assert set(verdicts(run(project, "-j2")).values()) == {"pass"}


@pytest.mark.parametrize("properties", ["RESOURCE_LOCK db", "RUN_SERIAL ON", "PROCESSORS 3"])
def test_exclusive_tests_never_overlap(project, properties):
    configure(project, "".join(sh(f"t{n}", "mkdir held && sleep 0.2 && rmdir held", properties) for n in range(4)))
    assert set(verdicts(run(project, "-j4")).values()) == {"pass"}


def stopped_amid_a_fixture(project, cleanup):
    tests = sh("up", "echo up >>../log", "FIXTURES_SETUP db") + sh("down", cleanup, "FIXTURES_CLEANUP db")
    tests += sh("use", "echo use >>../log; test -e ../fails && exit 1; sleep 99", "FIXTURES_REQUIRED db")
    tests += sh("later", "true", "FIXTURES_REQUIRED db DEPENDS use")
    tests += sh("up2", "true", "FIXTURES_SETUP other DEPENDS use") + sh("down2", "true", "FIXTURES_CLEANUP other")
    configure(project, tests)
    return dict.fromkeys(["use", "later", "up2", "down2", "down"], "cancelled") | {"up": "pass"}


def test_a_cleanup_runs_after_max_failures_if_its_setup_has(project):
    expected = stopped_amid_a_fixture(project, "true")
    project.write("fails", "")
    assert verdicts(run(project, "--max-failures", "1")) == expected | {"use": "fail", "down": "pass"}


@pytest.mark.parametrize(("cleanup", "verdict"), [("true", "pass"), ("touch ../cleaning; sleep 99", "cancelled")])
def test_a_cleanup_runs_after_ctrl_c_until_the_second(project, cleanup, verdict):
    expected = stopped_amid_a_fixture(project, cleanup)
    process = project.start_run("--tests", "ctest=build")
    wait_until(lambda: (project / "log").exists() and "use" in (project / "log").read_text())
    process.send_signal(signal.SIGINT)
    if verdict == "cancelled":
        wait_until((project / "cleaning").exists)
        process.send_signal(signal.SIGINT)
    assert verdicts(project.finish(process)) == expected | {"down": verdict}


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_pinned_tests_have_cores_of_their_own(project):
    script = "grep Cpus_allowed_list /proc/self/status | cut -f2 >>../log; until [ $(wc -l <../log) = 2 ]; do :; done"
    configure(project, "".join(sh(name, script, "PROCESSOR_AFFINITY ON TIMEOUT 30") for name in "ab"))
    assert run(project, "-j2").status == 0
    assert len({int(core) for core in project.log()}) == 2


def test_a_timeout_sends_the_tests_own_signal_first(project, monkeypatch):
    newest = os.environ.get("COVEY_TEST_NEW_CMAKE") or missing("CMake 4.4's folder, in COVEY_TEST_NEW_CMAKE")
    monkeypatch.setenv("PATH", newest, prepend=":")
    script = "trap 'echo asked >>../log; exit 0' USR1; while :; do sleep 0.05; done"
    configure(project, sh("t", script, "TIMEOUT 1 TIMEOUT_SIGNAL_NAME SIGUSR1 TIMEOUT_SIGNAL_GRACE_PERIOD 30"))
    assert verdicts(run(project)) == {"t": "timeout"}
    assert project.log() == ["asked"]


def test_a_program_that_a_fixture_builds_is_found(project):
    tests = sh("make", "cp /bin/true made", "FIXTURES_SETUP built")
    tests += "add_test(NAME use COMMAND ${CMAKE_BINARY_DIR}/made)\nset_tests_properties(use PROPERTIES FIXTURES_REQUIRED built)"
    configure(project, tests)
    assert verdicts(run(project)) == {"make": "pass", "use": "pass"}


def test_a_multi_config_build_needs_its_configuration(project):
    require("ninja")
    configure(project, sh("t", "test $<CONFIG> = Release"), "-G", "Ninja Multi-Config")
    assert "name a configuration" in entry(run(project), "t")["reason"]
    assert verdicts(run(project, "--", "-C", "Release")) == {"t": "pass"}


@pytest.mark.parametrize(
    ("tests", "args", "reason"),
    [
        ("", [], "ctest found no tests in build"),
        (sh("t", "true"), ["--repeat", "until-pass:2"], "covey cannot honour --repeat"),
        (
            sh("t", "true") + 'file(WRITE ${CMAKE_BINARY_DIR}/CTestCustom.cmake "set(CTEST_CUSTOM_PRE_TEST true)")',
            [],
            "CTEST_CUSTOM_PRE_TEST",
        ),
        (sh("a", "true", "DEPENDS b") + sh("b", "true", "DEPENDS a"), [], "in a circle"),
    ],
)
def test_what_covey_cannot_honour_is_an_error_that_names_it(project, tests, args, reason):
    configure(project, tests)
    task = run(project, "--", *args).only
    assert task["verdict"] == "error"
    assert reason in task["reason"]


@pytest.mark.parametrize(
    ("pattern", "text", "matches"),
    [
        ("[^]a]", b"]a", False),
        (r"[\n]", b"\\", True),
        (r"a\.b", b"axb", False),
        ("a+?", b"a", False),
        ("(a|b)+c", b"abc", True),
    ],
)
def test_cmakes_dialect_of_regexes(pattern, text, matches):
    assert bool(cmake_regex(pattern).search(text)) == matches
