"""Gangs on one host. test_conformance.py has them on every backend."""

import socket
import time

import pytest
from support import wait_until
from support.boards import free_port

import covey

pytestmark = pytest.mark.slow

MEET = "touch met-{gang.id}-{gang.rank}; until [ $(ls met-{gang.id}-* | wc -l) = {gang.size} ]; do sleep 0.02; done"
"""Ends only if all members run at once."""

RANK_0_ENDS_FIRST = (
    "if [ {gang.rank} = 0 ]; then echo $$ >pid; "
    "else until [ -s pid ] && ! kill -0 $(cat pid) 2>/dev/null; do sleep 0.02; done; sleep 0.3; fi"
)
"""Holds the other ranks until rank 0 has ended, and then gives covey a moment in which it must not stop them."""


def outputs(id="t"):
    return {member.rank: member.result.stdout.decode() for member in covey.open_run().result(id).members()}


def test_members_get_their_roles_in_placeholders_and_variables(project):
    task = project.task(
        """
        gang = { roles = { server = 1, worker = 2 } }
        run = '''
        test "{gang.rank} {gang.size} {gang.role} {gang.role_rank}" = "$COVEY_RANK $COVEY_SIZE $COVEY_ROLE $COVEY_ROLE_RANK"
        echo $(({gang.rank} + 10)) {gang.size} {gang.role} {gang.role_rank} {gang.sizes.worker} {gang.host} $COVEY_RESTART
        '''
    """,
        "-j3",
    ).only
    assert task["verdict"] == "pass"
    assert [member["role"] for member in task["members"]] == ["server", "worker", "worker"]
    assert outputs() == {
        rank: f"1{rank} 3 {role} 2 127.0.0.1 0\n" for rank, role in enumerate(["server 0", "worker 0", "worker 1"])
    }


def test_show_prints_the_member_with_a_rank(project):
    project.task('gang.size = 3\nrun = "echo {gang.rank}"', "-j3")
    assert project.stdout("t", "--rank", "2") == b"2\n"


def test_show_names_the_ranks_when_given_another(project):
    project.task('gang.size = 3\nrun = "true"', "-j3")
    assert "its ranks are 0 to 2" in project.refusal("show", "t", "--rank", "3")


def test_gangs_start_whole_beside_small_tasks_and_never_share_a_port(project):
    outcome = project.suite(f"""
        axes = {{ n = [1, 2, 3, 4], turn.range = [1, 4], i.range = [1, 100] }}
        tasks.small.run = "sleep 0.01; : {{i}}"
        [tasks.gang]
        gang.size = "{{n}}"
        over = "turn"
        timeout = 30
        run = "[ {{gang.rank}} != 0 ] || mkdir port{{gang.port}}; {MEET}; [ {{gang.rank}} != 0 ] || rmdir port{{gang.port}}"
    """).run("-j4")
    assert outcome.status == 0
    assert sum(len(task["members"]) for task in outcome.tasks) == 40


def test_gangs_with_one_fixed_port_take_turns(project):
    port = free_port()
    project.suite(f"""
        axes.n = [1, 2, 3]
        tasks.t = {{ run = "mkdir {{gang.port}}; sleep 0.2; rmdir {port}; : {{n}}", gang = {{ size = 1, port = {port} }} }}
    """)
    assert project.run("-j3").status == 0


def test_a_fixed_port_that_is_taken_is_an_error(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        task = project.task(f'run = "true"\ngang = {{ size = 1, port = {port} }}').only
    assert f"cannot use port {port} of 127.0.0.1: Address already in use" in task["reason"]


def test_a_gang_that_can_never_fit_gives_the_numbers(project):
    outcome = project.suite(f"""
        defaults = {{ run = "{MEET}", timeout = 30 }}
        [tasks]
        eight.gang = {{ size = 8 }}
        wide = {{ gang.size = 2, cpus = 2 }}
        memory = {{ gang = {{ size = 3, oversubscribe = true }}, memory = "1GiB" }}
        spread.gang = {{ size = 2, spread = true }}
    """).run("-j2", "--memory", "2GiB")
    assert {id: entry["reason"] for id, entry in outcome.entries.items()} == {
        "eight": "needs room for 8 members with 1 cpu each, but the run has room for 2; raise -j, or add oversubscribe = true to `gang`",
        "wide": "needs room for 2 members with 2 cpus each, but the run has room for 1; raise -j, or add oversubscribe = true to `gang`",
        "memory": "needs room for 3 members with 1 cpu, 1 GiB each, but the run has room for 2",
        "spread": "needs 2 hosts to spread over, but the run has 1",
    }


@pytest.mark.parametrize(("gang", "members"), [("size = 8, oversubscribe = true", 8), ('size = "all"', 1)])
def test_a_gang_may_oversubscribe_or_have_a_member_for_each_worker(project, gang, members):
    task = project.task(f'run = "{MEET}"\ntimeout = 30\ngang = {{ {gang} }}', "-j2").only
    assert (task["reason"], len(task["members"])) == ("", members)


def test_each_member_gets_gpus_of_its_own_but_under_torch_sees_its_neighbours(project):
    project.suite("""
        defaults = { run = "echo $CUDA_VISIBLE_DEVICES", gpus = 1 }
        tasks.own.gang = { size = 2 }
        tasks.torch.gang = { size = 2, preset = "torch" }
    """).run("-j2", "--gpus", "2")
    assert (outputs("own"), outputs("torch")) == ({0: "0\n", 1: "1\n"}, {0: "0,1\n", 1: "0,1\n"})


@pytest.fixture
def server_and_clients(project):
    """A suite in which rank 0 is a helper, and each rank prints a case and keeps a file."""
    return project.suite("""
        [tasks.t]
        gang = { roles = { server = 1, client = 2 }, helpers = ["server"] }
        run = "echo 1..1; echo ok 1 rank{gang.rank}; echo {gang.rank} >{out}/f; [ {gang.role} = client ] || sleep 99"
        expect = "expected"
        results.format = "tap"
    """)


def test_the_first_rank_that_is_no_helper_is_the_lead(server_and_clients, project):
    project.write("expected", "1..1\nok 1 rank1\n")
    outcome = project.run("-j3")
    assert outcome.verdicts == {"t": "pass", "t::rank1": "pass", "t::rank2": "pass"}
    assert {"f", "rank-2/f"} <= outcome.entries["t"]["files"].keys()


def test_accept_takes_the_output_of_the_lead(server_and_clients, project):
    assert project.run("-j3").only["verdict"] == "new"
    assert project.covey("accept").status == 0
    assert (project / "expected").read_text() == "1..1\nok 1 rank1\n"


@pytest.mark.parametrize(
    ("other", "fields", "verdict", "reason"),
    [
        ("exit 3", "", "fail", "rank 1 (aide): exit status 3"),
        ("exit 3", "xfail = 'known'", "xfail", "known"),
        ("kill -KILL $$", "exit = 'any'", "fail", "rank 1 (aide): killed by SIGKILL"),
        ("./absent", "xfail = 'known'", "error", "rank 1 (aide): exit status 127"),
        ("sleep 99", "timeout = 0.3", "timeout", "still running after 300ms"),
    ],
)
def test_even_a_helper_that_fails_decides_the_verdict(project, other, fields, verdict, reason):
    task = project.task(
        f"""
        gang = {{ roles = {{ main = 1, aide = 1 }}, helpers = ["aide"] }}
        run = "[ {{gang.rank}} = 0 ] || {other}; sleep 99"
        {fields}
    """,
        "-j2",
    ).only
    assert task["verdict"] == verdict, task
    assert reason in task["reason"]


def test_a_member_that_fails_after_rank_0_has_passed_makes_it_red(project):
    task = project.task(f'gang.size = 2\nrun = "{RANK_0_ENDS_FIRST}; [ {{gang.rank}} = 0 ]"', "-j2").only
    assert (task["verdict"], task["reason"]) == ("fail", "rank 1: exit status 1")


@pytest.mark.parametrize(
    ("end", "options", "verdict", "log"),
    [
        ("kill -KILL $$", "restarts = 2", "pass", "0:0 0:1 0:2 1:0 1:1 1:2"),
        ("kill -SEGV $$", "restarts = 2", "flaky", "0:0 0:1 0:2 1:0 1:1 1:2"),
        ("kill -KILL $$", "restarts = 1", "fail", "0:0 0:1 1:0 1:1"),
        ("exit 1", "restarts = 2", "fail", "0:0 1:0"),
        ("kill -KILL $$", "recover = 'member'", "pass", "0:0 1:0 1:1 1:2"),
        ("kill -SEGV $$", "recover = 'member'", "flaky", "0:0 1:0 1:1 1:2"),
        ("kill -KILL $$", "recover = 'member', restarts = 1", "fail", "0:0 1:0 1:1"),
    ],
)
def test_a_lost_member_starts_the_gang_or_itself_again(project, end, options, verdict, log):
    task = project.task(
        f"""
        gang = {{ size = 2, {options} }}
        run = '''
        echo {{gang.rank}}:$COVEY_RESTART >>log; touch {{gang.id}}-{{gang.rank}}
        if [ {{gang.rank}} = 0 ]; then until [ -e done ]; do sleep 0.02; done; exit; fi
        until [ -e {{gang.id}}-0 ]; do sleep 0.02; done; [ $COVEY_RESTART = 2 ] || {end}; touch done
        '''
    """,
        "-j2",
    ).only
    assert (task["verdict"], " ".join(sorted(project.log()))) == (verdict, log), task


def test_a_gang_is_retried(project):
    run = "[ {gang.rank} = 0 ] || [ -e once ] || { touch once; false; }"
    assert project.task(f'run = "{run}"\ngang.size = 2\nretries = 1', "-j2").only["verdict"] == "flaky"


def test_a_child_may_be_a_gang(project):
    outcome = project.task(
        """run = '''echo '{"name": "c", "run": "echo $COVEY_RANK", "gang": {"size": 2}}' >{children}'''""", "-j2"
    )
    assert outcome.verdicts == {"t": "pass", "t/c": "pass"}
    assert outputs("t/c") == {0: "0\n", 1: "1\n"}


def test_each_member_has_the_needs_and_services(project):
    outcome = project.suite(r"""
        services.s = { run = "echo up 7; sleep 99", ready = 'up (?P<n>\d)' }
        tasks.build.run = "echo built >{out}/f"
        tasks.t = { run = "cat {needs.build}/f; echo {s.n}", gang.size = 2 }
    """).run("-j2")
    assert outcome.verdicts == {"build": "pass", "t": "pass"}
    assert outputs() == {0: "built\n7\n", 1: "built\n7\n"}


def test_a_gang_is_not_cached(project):
    assert project.task('run = "true"\ngang.size = 2\ncache = true\ntools = []', "-j2").status == 0
    assert not project.run("-j2").only["cached"]
    assert "cache: not used: a gang's" in project.covey("show", "t").out


def test_status_says_why_a_gang_waits(project):
    process = project.suite("""
        axes.n = [1, 2]
        tasks.t = { run = "touch {n}-{gang.rank}; until [ -e go ]; do sleep 0.02; done", gang.size = 2 }
    """).start_run("-j3")
    wait_until(lambda: len([*project.folder.glob("?-?")]) == 2)
    assert "waits for room for all its members (1 cpu free)" in covey.status().tasks[1].why
    project.write("go")
    assert project.finish(process).status == 0


def test_a_pause_stops_the_clocks_of_all_members(project):
    timeout = 4
    project.suite(f'tasks.t = {{ run = "sleep 99 || :", gang.size = 2, timeout = {timeout} }}')
    process = project.start_run("-j2")
    sleeps = project.wait_for("sleep", 2)
    covey.pause()
    wait_until(lambda: all(each.status() == "stopped" for each in project.processes("sh")))
    time.sleep(timeout)  # the time is the behaviour
    for each in sleeps:
        each.kill()
    covey.unpause()
    assert project.finish(process).status == 0


def test_interface_chooses_the_address(project):
    project.suite('tasks.t = { run = "echo {gang.host} {gang.interface}", gang.size = 1 }')
    assert project.run("--interface", "127.0.0.0/8").status == 0
    assert project.stdout("t").startswith(b"127.0.0.1 lo")


def test_an_unknown_interface_is_an_error_that_lists_the_others(project):
    assert " has only lo" in project.task('run = "true"\ngang.size = 1', "--interface", "ib9").only["reason"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("gang = 4", "expected a table with either `size` or `roles`"),
        ("gang.size = 0", "gang.size"),
        ("gang.size = '{n}'", "gang.size"),
        ("gang = { size = 2, preset = 'toch' }", "torch"),
        ("gang = { size = 2, restart = 1 }", "restarts"),
        ("gang = { roles = { a = 1 }, helpers = ['a'] }", "a role that is no helper"),
        ("gang = { roles = { a = 1, b = 'all' } }", '"all" cannot stand beside other roles'),
        ("gang.size = 2\ndevice = 'd'", "cannot hold devices"),
        ("gang.size = 2\nenv.X = '{gang.rnak}'", "rank"),
        ("env.X = '{gang.rank}'", "gang"),
    ],
)
def test_a_mistake_in_a_gang_is_named(project, fields, message):
    assert message in project.suite(f"axes.n = [1, 'two']\n[tasks.t]\nrun = 'true'\n{fields}").refusal("run")


@pytest.mark.parametrize(("other", "verdict"), [(1, "fail"), (0, "skip"), (77, "skip")])
def test_a_member_that_skips_hides_no_later_failure(project, other, verdict):
    run = f"[ {{gang.rank}} = 0 ] || exit 77; sleep 0.3; exit {other}"  # time in which it must not be stopped
    outcome = project.task(f'run = "{run}"\nexit = {{ 0 = "pass", 77 = "skip" }}\ngang.size = 2', "-j2")
    assert outcome.only["verdict"] == verdict


def test_every_report_takes_a_gang_that_is_flaky_within_one_attempt(project):
    fields = 'run = "[ {gang.rank}{gang.restart} != 10 ] || kill -SEGV $$"\ngang = { size = 2, recover = "member" }'
    assert project.task(fields, "-j2", "--html", "r.html", "--junit", "r.xml").only["verdict"] == "flaky"
    assert "SIGSEGV" in (project / "r.html").read_text()
    assert "<flakyFailure" in (project / "r.xml").read_text()


def test_a_crash_on_being_stopped_is_noted(project):
    outcome = project.suite("""
        [tasks.crash]
        gang = { roles = { lead = 1, aide = 1 }, helpers = ["aide"] }
        run = '''
        if [ {gang.rank} = 0 ]; then until [ -e up ]; do sleep 0.02; done; exit; fi
        trap 'kill -SEGV $$' TERM; touch up; sleep 99 & wait
        '''
    """).run("-j2")
    assert outcome.verdicts == {"crash": "pass"}
    assert "crashed with SIGSEGV" in outcome.out


def test_a_file_of_the_lead_that_clashes_with_another_members_folder_is_an_error(project):
    assert project.task('gang.size = 2\nrun = "mkdir {out}/rank-1"', "-j2").only["verdict"] == "error"


def test_xfail_hides_no_other_members_error(project):
    script = RANK_0_ENDS_FIRST + "; if [ {gang.rank} = 0 ]; then echo other; else nosuchcommand; fi"
    project.write("right", "right\n")
    outcome = project.task(f"run = '{script}'\ngang.size = 2\nexpect = 'right'\nxfail = 'known'", "-j2")
    assert outcome.only["verdict"] == "error"
    assert outcome.only["reason"].startswith("rank 1")


def test_new_output_of_the_lead_stops_nobody_and_is_not_accepted_beside_a_failure(project):
    script = RANK_0_ENDS_FIRST + "; if [ {gang.rank} = 0 ]; then echo partial; else exit 1; fi"
    assert project.task(f"run = '{script}'\ngang.size = 2\nexpect = 'out'", "-j2").only["verdict"] == "fail"
    assert project.covey("accept").status == 1
    assert not (project / "out").exists()


def test_children_of_another_member_than_the_lead_get_a_note(project):
    notes = project.task("run = '[ {gang.rank} = 0 ] || echo x >{children}'\ngang.size = 2", "-j2").only["notes"]
    assert [note.split()[:3] for note in notes] == [["rank", "1", "wrote"]]


@pytest.mark.parametrize(
    ("lead", "other", "marks", "verdicts"),
    [
        ("1..1,ok a", "1..1,not ok a", "", {"t": "fail", "t::a": "fail"}),
        ("1..1,ok a", "not ok b", "", {"t": "fail", "t::a": "pass", "t::b": "fail"}),
        ("1..1,ok a", "1..2,ok a", "", {"t": "fail", "t::a": "pass"}),
        ("1..1,ok a", "a log", "", {"t": "pass", "t::a": "pass"}),
        ("1..1,ok a", "1..1,not ok a", "a", {"t": "xfail", "t::a": "xfail"}),
        ("1..1,not ok a", "1..1,ok a", "a", {"t": "xfail", "t::a": "xfail"}),
        ("1..1,ok a", "1..1,ok a", "a", {"t": "xpass", "t::a": "xpass"}),
    ],
)
def test_the_cases_of_every_member_count(project, lead, other, marks, verdicts):
    project.write("0", lead.replace(",", "\n"))
    project.write("1", other.replace(",", "\n"))
    rule = f"rules = {{ when.case = '{marks}', xfail = 'known' }}" if marks else ""
    assert (
        project.task(f"run = 'cat {{gang.rank}}'\ngang.size = 2\nresults.format = 'tap'\n{rule}", "-j2").verdicts
        == verdicts
    )


def test_each_members_own_results_file_and_expected_file_count(project):
    project.write("0", "<testsuite><testcase name='a'/></testsuite>")
    project.write("1", "<testsuite><testcase name='a'><failure/></testcase></testsuite>")
    outcome = project.suite("""
        defaults.gang.size = 2
        tasks.cases = { run = "cp {gang.rank} r{gang.rank}", results = { format = "junit", file = "r{gang.rank}" } }
        tasks.output = { run = "cat 0", expect = "{gang.rank}" }
    """).run("-j2")
    assert outcome.verdicts == {"cases": "fail", "cases::a": "fail", "output": "fail"}
    assert all(task["reason"].startswith("rank 1") for task in outcome.tasks)


def test_a_failure_that_a_stopped_helper_has_printed_counts(project):
    script = "[ {gang.rank} = 0 ] || { echo not ok b; touch printed; sleep 99; }; until [ -e printed ]; do sleep 0.02; done; echo 1..1; echo ok a"
    fields = f"run = '{script}'\ngang = {{ roles = {{ w = 1, s = 1 }}, helpers = ['s'] }}\nresults.format = 'tap'"
    assert project.task(fields, "-j2").verdicts == {"t": "fail", "t::a": "pass", "t::b": "fail"}


@pytest.mark.parametrize("run", ['["./{gang.role}"]', '"./{gang.role}"'])
@pytest.mark.parametrize("options", [[], ["--ship"]])
def test_a_helper_that_cannot_start_is_seen_although_the_others_end_at_once(project, run, options):
    project.write("worker", "#!/bin/sh\n", executable=True)
    fields = f"run = {run}\ninputs = 'worker'\ngang = {{ roles = {{ worker = 1, server = 1 }}, helpers = ['server'] }}"
    assert {*project.task(fields, "-j2", "--repeat", "10", *options).verdicts.values()} == {"error"}


WITH_A_HELPER = """
gang = {{ roles = {{ srv = 1, w = 1 }}, helpers = ["srv"], oversubscribe = true }}
run = 'if [ {{gang.role}} = srv ]; then {helper}; touch up; exec sleep 99; fi; until [ -e up ]; do sleep 0.05; done; echo w'
"""


@pytest.mark.parametrize(("printed", "verdict"), [("srv", "pass"), ("wrong", "fail")])
def test_a_stopped_helpers_output_is_compared_with_its_expected_file(project, printed, verdict):
    project.write("srv.out", "srv\n")
    project.write("w.out", "w\n")
    fields = WITH_A_HELPER.format(helper=f"echo {printed}") + 'expect = "{gang.role}.out"'
    assert project.task(fields).only["verdict"] == verdict


def test_a_helper_is_judged_to_the_end_however_long_that_takes(project):
    project.write("srv.out", "srv\n")
    project.write("w.out", "w\n")
    fields = WITH_A_HELPER.format(helper="seq 1000000") + 'expect = "{gang.role}.out"\nscrub = [["x", "y"]]'
    assert project.task(fields).only["reason"] == "rank 0 (srv): output differs from srv.out"


def test_a_helper_that_rewrites_its_expected_file_is_an_error(project):
    project.write("srv.out", "srv\n")
    project.write("w.out", "w\n")
    fields = WITH_A_HELPER.format(helper="echo wrong >srv.out; echo wrong") + 'expect = "{gang.role}.out"'
    assert project.task(fields).only["verdict"] == "error"


@pytest.mark.parametrize(("status", "verdict"), [(77, "skip"), (3, "fail")])
def test_a_helpers_output_is_not_compared_if_the_others_ended_early(project, status, verdict):
    project.write("srv.out", "never printed\n")
    fields = WITH_A_HELPER.format(helper="true").replace("echo w", f"exit {status}")
    task = project.task(fields + 'expect = "{gang.role}.out"\nexit = { 0 = "pass", 77 = "skip" }').only
    assert (task["verdict"], task["reason"]) == (verdict, f"rank 1 (w): exit status {status}")


def test_a_sanitizers_report_from_a_stopped_helper_gets_a_note(project):
    report = "a.c:3:9: runtime error: signed integer overflow"
    (note,) = project.task(WITH_A_HELPER.format(helper=f"echo {report} >&2")).only["notes"]
    assert note == f"rank 0 (srv): it was stopped after a sanitizer's report: {report}"


def test_an_xfail_that_covers_a_helpers_failure_says_so(project):
    task = project.task(WITH_A_HELPER.format(helper="exit 1") + 'xfail = "known"').only
    assert (task["verdict"], task["notes"]) == ("xfail", ["the xfail covers a helper, rank 0 (srv): exit status 1"])


@pytest.mark.parametrize(
    ("fields", "file", "edited"),
    [
        ('run = "echo true"\nexpect = "f{gang.rank}"', "f1", "other"),
        ('run = "sh"\nstdin = "f{gang.rank}"', "f1", "false"),
        ('run = ["sh", "f{gang.rank}"]', "f1", "false"),
        ('run = ["sh", "{gang.role}.sh"]', "member.sh", "false"),
    ],
)
def test_a_resume_follows_the_files_that_members_name_by_rank_or_role(project, fields, file, edited):
    for name in ("f0", "f1", "member.sh"):
        project.write(name, "true\n")
    assert project.task(f"gang.size = 2\n{fields}", "-j2").only["verdict"] == "pass"
    assert "resumed with 0 of 1 task" in project.run("--resume", "-j2").out
    project.write(file, edited)
    assert project.run("--resume", "-j2").only["verdict"] == "fail"


def test_a_restarted_rank_stands_for_its_last_start(project):
    script = "echo start {gang.restart}; [ {gang.rank} = 1 ] || exit 0; [ {gang.restart} = 1 ] || kill -9 $$; exit 1"
    assert project.task(f'run = "{script}"\ngang = {{ size = 2, recover = "member" }}', "-j2").status == 1
    assert project.stdout("t", "--rank", "1") == b"start 1\n"
    assert project.covey("tail", "t", "--rank", "1").out.startswith("start 1\n")
    assert project.covey("fetch", "1", "fetched").status == 0
    assert [(project / f"fetched/t/rank-{rank}/stdout").read_text() for rank in (0, 1)] == ["start 0\n", "start 1\n"]


def test_one_members_expected_file_is_enough_to_show_that_the_path_is_right(project):
    fields = 'gang.size = 2\nrun = "true"\nexpect = "{gang.rank}.out"'
    assert "no task of t has an expected file such as 0.out" in project.task(fields, "-j2").out
    project.write("1.out")
    assert "warning" not in project.task(fields, "-j2").out
