"""What every driver must do alike, and then what is particular to some."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import COVEY, cmdline, stand_in_adb, wait_until
from support.boards import HERE, KINDS, board, compiler

pytestmark = pytest.mark.slow
SHELLS = ["ssh", "adb", "ssh:busybox", "ssh:android 11", "adb:android", "adb:android 11", "adb:android 9"]
"""A kind of device, and after the colon the programs that it has."""
with_a_shell = pytest.mark.parametrize("device", SHELLS, indirect=True)


@pytest.fixture(params=KINDS)
def device(request, project, monkeypatch):
    """A project with a device called board. Its `build` is the start of a suite, and compiles guest.c."""
    shutil.copy(HERE / "guest.c", ".")
    project.kind, _, programs = request.param.partition(":")
    build = json.dumps([*compiler(project.kind), "-w", "guest.c", "-o", "{out}/guest"])
    project.build = (
        f"tasks.build = {{ run = {build}, device = 'host', inputs = 'guest.c' }}\ndefaults.device = 'board'\n"
    )
    with board(project.kind, project, monkeypatch, programs or "debian"):
        yield project


def wait_for_sleep(project, seconds):
    return wait_until(lambda: [each for each in project.processes("sleep") if cmdline(each)[-1:] == [seconds]])


def add_settings(text):
    with open(os.environ["COVEY_DEVICES"], "a") as file:
        file.write(text)


def guests(project):
    return [each for name in ("guest", "qemu-aarch64", "qemu-system-aarch64") for each in project.processes(name)]


@pytest.mark.parametrize("options", [[], ["--ship"]])
def test_output_status_files_and_verdicts_are_as_on_a_host(device, options):
    device.write("data/it's$x", "content\n")
    device.write("expected", "hello\ncontent\n")
    device.write("tap", "1..2\nok 1 a\nnot ok 2 b\n")
    device.suite(
        device.build
        + """
        axes.f.glob = "data/*"
        tasks.same = { run = "{needs.build}/guest say hello cat {f.abs}", expect = "expected", exact = true }
        tasks.differs = { run = ["{needs.build}/guest", "say", "bye"], expect = "expected" }
        tasks.status = { run = "{needs.build}/guest exit 3" }
        tasks.allowed = { run = "{needs.build}/guest exit 7", exit = { 7 = "skip" } }
        tasks.absent = { run = "{needs.build}/absent" }
        tasks.out = { run = "{needs.build}/guest write {out}/kept word say {scratch}", expect = "scratch" }
        tasks.next = { run = "{needs.build}/guest cat {needs.out}/kept say s" }
        tasks.cases = { run = "{needs.build}/guest cat {root}/tap", inputs = "tap", results = { format = "tap" } }
        tasks.beside = { run = "echo {device.kind} {device.key}", where = "host" }
        [tasks.file]
        run = "{needs.build}/guest write {scratch}/r a:pass"
        results = { format = "lines", file = "{scratch}/r", pattern = '(?P<name>.*):(?P<verdict>.*)' }
    """
    )
    device.write("scratch", "{scratch}\n")
    outcome = device.run(*options)
    assert outcome.verdicts == {
        **dict.fromkeys(
            ["build", "same[f=data/it's$x]", "out", "next", "beside", "file", "file::a", "cases::a"], "pass"
        ),
        **dict.fromkeys(["differs", "status", "cases", "cases::b"], "fail"),
        "allowed": "skip",
        "absent": "error",
    }, outcome
    assert outcome.err == ""
    assert outcome.entries["status"]["exit_status"] == 3
    assert outcome.entries["status"]["device"].startswith("board")
    assert (device.stdout("next"), device.stdout("beside")) == (b"words\n", f"{device.kind} board\n".encode())


def test_a_timeout_ends_the_program_and_keeps_its_output(device):
    outcome = device.suite(
        device.build
        + """
        tasks.hangs = { run = "{needs.build}/guest say begun hang", timeout = 2, grace = 0.5 }
        tasks.later = { run = "{needs.build}/guest" }
    """
    ).run()
    assert outcome.verdicts == {"build": "pass", "hangs": "timeout", "later": "pass"}
    assert device.stdout("hangs") == b"begun\n"
    assert not guests(device)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_covey_ends_the_program_and_the_lease(device, number):
    process = device.suite(device.build + 'tasks.t.run = "{needs.build}/guest hang"').start_run()
    wait_until(lambda: guests(device))
    assert "leased" in device.covey("devices").out
    process.send_signal(number)
    outcome = device.finish(process)
    if number == signal.SIGINT:
        assert outcome.verdicts["t"] == "cancelled"
        assert not guests(device)
    wait_until(lambda: not guests(device) and "free" in device.covey("devices").out)


@pytest.mark.parametrize("device", [kind for kind in KINDS if kind != "qemu"], indirect=True)
def test_a_service_runs_on_the_device_across_tasks(device):
    subprocess.run([*compiler(device.kind), "-w", "guest.c", "-o", "guest"], check=True)
    outcome = device.suite(
        """
        axes.n = [1, 2]
        services.app = { run = ["{root}/guest", "say", "port=77", "hang"], where = "device", ready = 'port=(?P<port>\\d+)' }
        tasks.t = { run = "echo {n} {app.port}", device = "board", where = "host" }
    """
    ).run()
    assert outcome.status == 0
    assert device.stdout("t[n=2]") == b"2 77\n"
    assert not guests(device)


@with_a_shell
def test_values_variables_and_each_stream_pass_unchanged(device):
    device.write("in", "input\n")
    outcome = device.suite(r"""
        defaults.device = "board"
        axes.v = ["a b'$(x)"]
        tasks.streams = { run = 'cat; printf %s {v} "$E" >&2', stdin = "in", env.E = "\"e\n" }
        tasks.merged = { run = "echo a; echo b >&2; printf c", output = "merged" }
    """).run()
    assert [task["verdict"] for task in outcome.tasks] == ["pass", "pass"], outcome
    assert device.stdout("streams*") == b"input\n"
    assert device.covey("show", "--stderr", "streams*").bytes == b"a b'$(x)\"e\n"
    assert device.stdout("merged") == b"a\nb\nc"
    assert "left running" not in str([task["notes"] for task in outcome.tasks])


@with_a_shell
def test_shared_files_metrics_children_and_long_output_come_back(device):
    device.write("in", "input\n")
    outcome = device.suite("""
        defaults.device = "board"
        [tasks]
        first = { run = "cat in >{shared}/f", stdin = "in" }
        second = { run = "cat {shared}/f; echo loss 2 >>$COVEY_METRICS; seq 500000; exit 255", needs = "first" }
        parent = { run = '''echo '{"name": "c", "run": "echo $(uname) {device.kind}"}' >{children}''' }
    """).run()
    assert outcome.verdicts == {"first": "pass", "second": "fail", "parent": "pass", "parent/c": "pass"}, outcome
    assert (outcome.entries["second"]["metrics"], outcome.entries["second"]["exit_status"]) == ({"loss": 2}, 255)
    stdout = device.stdout("second")
    assert stdout.startswith(b"input\n1\n")
    assert stdout.endswith(b"\n500000\n")
    assert "left running" not in str([task["notes"] for task in outcome.tasks])


@with_a_shell
def test_a_crash_is_named_and_adds_nothing_to_the_output(device):
    task = device.task('run = ["sh", "-c", "kill -SEGV $$"]\nexit = "any"\ndevice = "board"').only
    assert task["verdict"] == "fail"
    assert "SIGSEGV" in task["reason"]
    assert device.covey("show", "--stderr", "t").bytes == b""
    assert "left running" not in str(task["notes"])


@with_a_shell
def test_what_a_task_leaves_is_ended_or_fetched(device):
    run = "setsid sleep 99 & sleep 98 & mkdir {out}/d; ln -s /etc {out}/l; echo >{out}/d/x; chmod 711 {out}/d/x"
    task = device.task(f'run = "{run}"\ndevice = "board"').only
    assert (task["verdict"], task["files"]) == ("pass", {"d/x": 1})
    assert "left running" in str(task["notes"])
    assert not device.processes("sleep")


@with_a_shell
def test_a_task_that_times_out_has_its_grace(device):
    run = "(trap 'echo bye; sleep 0.3; echo >{out}/tidied' TERM; sleep 99 & wait || :) & wait"
    task = device.task(f'run = "{run}"\ndevice = "board"\ntimeout = 1\ngrace = 30').only
    assert (task["verdict"], task["files"]) == ("timeout", {"tidied": 1})
    assert device.stdout("t") == b"bye\n"
    assert "left running" not in str(task["notes"])
    assert not device.processes("sleep")


@with_a_shell
def test_every_ending_gets_its_verdict(device):
    device.write("in.txt", "content\n")
    outcome = device.suite("""
        defaults.device = "board"
        [tasks]
        file = { run = "cat in.txt", inputs = "in.txt", expect = "in.txt" }
        late.run = "sleep 0.5; exit 7"
        argv.run = ["false"]
        hangs = { run = "sleep 99", timeout = 1 }
        deaf = { run = "trap '' TERM; env -i sleep 99; :", timeout = 1, grace = 0.2 }
        group.run = "kill -KILL 0"
    """).run()
    assert outcome.verdicts == {
        "file": "pass",
        **dict.fromkeys(["late", "argv", "group"], "fail"),
        **dict.fromkeys(["hangs", "deaf"], "timeout"),
    }, outcome
    assert [outcome.entries[id]["exit_status"] for id in ("late", "argv", "group")] == [7, 1, 137]
    assert not device.processes("sleep")


@pytest.mark.parametrize("device", ["adb"], indirect=True)
def test_an_adb_serial_may_have_a_space(device):
    device.phone.serial = "adb-R5CT1-abcDEF (2)._adb-tls-connect._tcp"
    assert device.task('run = "echo {device.serial}"\ndevice = "board"').status == 0
    assert device.stdout("t").decode() == device.phone.serial + "\n"


@pytest.mark.parametrize("device", ["ssh"], indirect=True)
@pytest.mark.parametrize(
    "line", ["RemoteCommand tmux", "SessionType none", "StdinNull yes", "ForkAfterAuthentication yes"]
)
def test_what_ssh_is_configured_to_do_on_a_login_does_not_apply(device, line):
    config = device.write("../ssh_config", f"{line}\nRequestTTY force\n")
    declared = Path(os.environ["COVEY_DEVICES"])
    declared.write_text(declared.read_text().replace('"none"', f'"{config}"'))
    device.write("in", "input\n")
    assert device.task('run = "sleep 0.2; cat in"\ninputs = "in"\ndevice = "board"').status == 0
    assert device.stdout("t") == b"input\n"


@with_a_shell
def test_a_file_that_was_not_pushed_gets_a_hint_and_is_not_accepted(device):
    device.write("data.txt", "real\n")
    task = device.task('run = "cat data.txt || echo fallback"\ndevice = "board"\nexpect = "expected"').only
    assert task["notes"][0].startswith("it may have missed data.txt: this device does not see")
    assert device.covey("accept").status
    assert not (device / "expected").exists()


@pytest.mark.parametrize("device", ["ssh"], indirect=True)
def test_two_spellings_of_one_board_share_its_lock(device):
    declared = Path(os.environ["COVEY_DEVICES"])
    text = declared.read_text()
    declared.write_text(text + text.replace("board]", "twin]").replace("127.0.0.1", "LocalHost"))
    listed = device.covey("lease", "board", "--", *COVEY, "devices").out
    assert listed.count("leased") == 2


@pytest.mark.parametrize("device", ["command"], indirect=True)
def test_a_program_that_the_emulator_cannot_load_is_an_error(device):
    device.write("prog", b"\x7fELF" + bytes(200), executable=True)
    task = device.task('run = ["./prog"]\ndevice = "board"\nexit = "any"').only
    assert task["verdict"] == "error"
    assert task["reason"].startswith("it could not start on its device: qemu-aarch64: ")


@pytest.mark.parametrize("device", ["adb"], indirect=True)
def test_each_content_is_pushed_once_and_each_task_gets_it_fresh(device):
    for n in range(60):
        device.write(f"data/{n}", b"x" * 100_000)
    run = "test $(cat data/* | wc -c) = 6000000; echo {n} >data/1"
    assert (
        device.suite(f'axes.n = [1, 2, 3]\ntasks.t = {{ run = "{run}", inputs = "data", device = "board" }}')
        .run()
        .status
        == 0
    )
    assert 100_000 < device.phone.pushed < 200_000 + 3 * 40_000


@with_a_shell
def test_a_broken_connection_is_no_pass(device):
    process = device.suite('tasks.t = { run = "sleep 99", device = "board", rerun = false }').start_run()
    wait_for_sleep(device, "99")
    if device.kind == "adb":
        device.phone.unplug()
    else:
        next(each for each in device.processes("ssh") if "-M" in each.cmdline()).kill()
    task = device.finish(process).only
    assert task["verdict"] == "error"
    assert task["reason"].startswith("the connection to its device broke")


@pytest.mark.parametrize("device", ["ssh"], indirect=True)
def test_a_board_that_vanishes_is_said_to_have_and_during_which_task(device):
    process = device.suite('defaults.device = "board"\ntasks.t.run = "sleep 99"\ntasks.u.run = "true"').start_run("-j1")
    wait_for_sleep(device, "99")
    for server in [each for each in psutil.Process().children(recursive=True) if each.name().startswith("sshd")]:
        server.kill()
    outcome = device.finish(process)
    assert re.search(r"the device board is set aside: ssh: connect .* \(it was lost while t ran\)", outcome.out)
    assert "its device board was lost during this attempt" in outcome.entries["t"]["notes"]
    assert outcome.verdicts == {"t": "error", "u": "error"}
    wait_until(lambda: not device.processes())
    for left in (device.board_folder / "disk").iterdir():  # covey can no longer reach it
        shutil.rmtree(left)


@pytest.mark.parametrize("device", ["ssh"], indirect=True)
def test_a_count_that_only_repeats_one_board_is_an_error(device):
    add_settings('count = 2\nuser = "user{device.index}"')
    task = device.task('run = "true"\ndevice = "board"').only
    assert task["verdict"] == "error"
    assert "board-0 and board-1 are one device" in task["reason"]


@pytest.mark.parametrize("device", ["adb"], indirect=True)
@pytest.mark.parametrize(("setting", "phones"), [("", 2), ("count = 1", 1)])
def test_adb_heeds_a_count(device, monkeypatch, setting, phones):
    monkeypatch.setattr(stand_in_adb, "ROWS", stand_in_adb.ROWS + "S4   device 1-4 model:Pixel_9\n")
    add_settings(setting)
    assert device.covey("devices").out.count("free") == phones


@pytest.mark.parametrize("device", ["adb"], indirect=True)
def test_adb_heeds_a_model_beside_a_serial(device):
    add_settings('serial = "S1"\nmodel = "Galaxy*"')
    assert "S1 is Pixel_8, and `model` asks for Galaxy*" in device.covey("devices").out


@pytest.mark.parametrize("device", ["adb"], indirect=True)
def test_a_task_runs_again_although_the_connection_breaks_twice(device):
    script = f"trap '' TERM; test -e {device / 'again'} || sleep 99; sleep 3"  # the first try's KILL must not hit it
    process = device.suite(f'tasks.t = {{ run = "{script}", device = "board" }}').start_run()
    wait_for_sleep(device, "99")
    device.write("again")
    device.phone.unplug(further_drops=1)
    task = device.finish(process).only
    assert (task["verdict"], task["attempts"], device.phone.drops) == ("pass", 2, 0), task["reason"]


@pytest.mark.parametrize("device", ["adb"], indirect=True)
def test_the_late_end_of_a_broken_try_spares_the_next(device):
    script = f"test -e {device / 'again'} || sleep 99; until [ -e {device / 'go'} ]; do sleep 0.05; done"
    process = device.suite(f'tasks.t = {{ run = "{script}", device = "board", grace = 0.1 }}').start_run()
    (first,) = wait_for_sleep(device, "99")
    wrapper = first.parent().parent()
    late = [wrapper, *(each for each in wrapper.children() if each != first.parent())]
    for each in late:
        each.suspend()
    device.write("again")
    device.phone.unplug()
    wait_for_sleep(device, "0.05")
    for each in reversed(late):
        each.resume()
    wait_until(lambda: not any(map(cmdline, late)))
    device.write("go")
    task = device.finish(process).only
    assert (task["verdict"], task["attempts"]) == ("pass", 2), task["reason"]


@pytest.mark.parametrize("device", ["adb"], indirect=True)
def test_adb_finds_its_phones(device):
    assert device.covey("devices").out.split()[6:] == ["board-S1", "board", "adb", "free"]


@pytest.mark.parametrize("device", ["adb"], indirect=True)
def test_adb_reboots_a_sick_phone(device):
    device.phone.booted.write_text("")
    assert device.task('run = "echo {device.serial} {device.model}"\ndevice = "board"').status == 0
    assert (device.stdout("t"), device.phone.reboots) == (b"S1 Pixel_8\n", 1)


@pytest.mark.parametrize("device", ["adb"], indirect=True)
def test_adb_says_why_each_phone_will_not_do(device):
    add_settings('model = "Galaxy*"')
    causes = "adb finds no such device; S1 is Pixel_8; S2 is unauthorized; S3 is without permissions"
    assert causes in device.task('run = "true"\ndevice = "board"').only["reason"]


@pytest.mark.parametrize("device", ["ssh"], indirect=True)
def test_ssh_logs_in_once(device):
    assert device.suite('axes.n.range = [1, 9]\ntasks.t = { run = ": {n}", device = "board" }').run().status == 0
    assert (device.board_folder / "sshd.log").read_text().count("Accepted publickey") == 1


@pytest.mark.parametrize("device", ["qemu"], indirect=True)
def test_a_machine_that_ends_without_its_marker_is_an_error(device):
    process = device.suite(
        device.build + 'tasks.t = { run = "{needs.build}/guest say up hang", xfail = "x" }'
    ).start_run()
    (machine,) = wait_until(lambda: guests(device))
    wait_until(lambda: machine.num_threads() > 2)
    machine.terminate()
    task = device.finish(process).entries["t"]
    assert task["verdict"] == "error"
    assert "without its `done` marker" in task["reason"]


@pytest.mark.parametrize("device", ["command"], indirect=True)
def test_a_device_without_a_shell_refuses_a_script(device):
    task = device.task('run = "/bin/true && touch on-the-host"\ndevice = "board"').only
    assert task["reason"] == 'board has no shell; write `run` as a list, or set where = "host"'


@pytest.mark.parametrize("device", ["ssh"], indirect=True)
def test_a_task_that_a_pause_could_not_freeze_has_a_note(device):
    process = device.suite('tasks.t = { run = "sleep 99 || true", device = "board" }').start_run()
    sleeper = wait_for_sleep(device, "99")[0]
    assert device.covey("pause").status == device.covey("unpause").status == 0
    sleeper.kill()
    assert device.finish(process).only["notes"][0].startswith("it went on through a pause")


@with_a_shell
def test_a_folder_arrives_by_each_of_its_paths(device):
    device.write("data/real/f", "content\n")
    (device / "data/alias").symlink_to("real")
    assert (
        device.task('run = "cat data/alias/f data/real/f"\ninputs = "data"\ndevice = "board"').only["verdict"] == "pass"
    )


@with_a_shell
def test_results_come_back_from_a_glob_or_a_folder(device):
    outcome = device.suite("""
        defaults = { device = "board", run = "for f in {scratch}/a {out}/a; do printf '1..1\\\\nok a' >$f.tap; done" }
        tasks.glob.results = { format = "tap", file = "{scratch}/*.tap" }
        tasks.folder.results = { format = "tap", file = "{out}" }
        tasks.here.results = { format = "tap", file = "*.tap" }
    """).run()
    assert outcome.verdicts == {
        "glob": "pass",
        "glob::a": "pass",
        "folder": "pass",
        "folder::a": "pass",
        "here": "error",
    }
    assert "must be in {scratch} or {out}" in outcome.entries["here"]["reason"]


@pytest.mark.parametrize("options", [[], ["--ship"], ["--state", "../state"]])
@pytest.mark.parametrize("device", ["ssh", "adb"], indirect=True)
def test_a_device_gets_what_a_command_names_in_lasting_folders_and_keeps_nothing_there(device, options):
    outcome = device.suite("""
        setup.data.run = "echo word >{setup.data}/word"
        tasks.build.run = "cd {work}; echo 'test $(cat $1) = word' >check.sh; mkdir -p 'a b' c; touch 'a b/f' c/g1"
        tasks.glob = { device = "board", run = "ls {work.build}/c/g? {work.build}/[c]heck.sh" }
        tasks.space = { device = "board", run = ["cat", "{work.build}/a b/f"] }
        tasks.within = { device = "board", run = "cat g1", cwd = "{work.build}/c" }
        tasks.reads = { device = "board", run = "sh {work.build}/check.sh {setup.data}/word" }
        tasks.writes = { device = "board", run = "mkdir -p {work}; touch {work}/lost" }
    """).run(*options)
    passing = dict.fromkeys(["build", "reads", "glob", "space", "within"], "pass")
    assert outcome.verdicts == {**passing, "writes": "error"}, outcome
    assert outcome.entries["writes"]["reason"].startswith("what it writes to {work} would stay on its device")


def test_a_resume_follows_a_devices_declaration(project):
    suite = """
        devices.box = { kind = "command", prefix = ["env", "ON=WORD", "N={device.index}"], shell = true, count = 2 }
        tasks.t = { device = "box", run = "test $ON = box" }
    """
    assert project.suite(suite.replace("WORD", "box")).run().only["verdict"] == "pass"
    project.suite(suite.replace("WORD", "box").replace("count = 2", "count = 3"))
    assert "resumed with 0 of 1 task" in project.run("--resume").out
    outcome = project.suite(suite.replace("WORD", "other")).run("--resume")
    assert outcome.only["verdict"] == "fail"
    assert "[devices.box] changed" in outcome.out
