"""The manual: every example runs, every link leads somewhere, and the reference is that of the code."""

import itertools
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections import deque

import pytest
from support import (
    REPOSITORY,
    mpiexec,
    require,
    require_isolation,
    require_modules,
    require_observation,
    schema_errors,
    wait_until,
)
from support.boards import declaration, free_port, sshd
from support.hosts import this_machine
from support.repositories import Repository
from support.runners import verdicts

import covey

PAGES = {path.stem: path for path in (REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md"))}
REFERENCE = runpy.run_path(REPOSITORY / "docs/reference.py")
COMMANDS = {context.command_path: context.command for context in REFERENCE["commands"]()}
MAIN = '#include <stdio.h>\nint main(void) { puts("hello"); }\n'


def examples(name):
    return re.findall(r"^```(toml|sh|python|json)\n(.*?)^```", PAGES[name].read_text(), re.MULTILINE | re.DOTALL)


def parse(line):
    """Parses a line as covey's command line would, without running it."""
    words = shlex.split(line, comments=True)
    words = words[: next((n for n, word in enumerate(words) if word[0] in "&|>"), len(words))]
    name = max((name for name in COMMANDS if words[: name.count(" ") + 1] == name.split()), key=len)
    COMMANDS[name].make_context(name, words[name.count(" ") + 1 :])


@pytest.mark.parametrize("name", REFERENCE["pages"]())
def test_the_reference_is_up_to_date(name):
    assert PAGES[name].read_text() == REFERENCE["pages"]()[name], "run `make docs`"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example_that_parses(name):
    lines = re.findall(r"covey [^)\n]*", COMMANDS[name].help.partition("Example")[2])
    assert any(line.startswith(name) for line in lines)
    for line in lines:
        parse(line)


def test_every_verdict_is_described():
    assert all(f"| `{verdict}` |" in PAGES["judging"].read_text() for verdict in covey.Verdict)


def test_the_variables_that_are_described_are_those_that_are_read():
    source = "".join(path.read_text() for path in REPOSITORY.glob("src/covey/**/*.py"))
    read = set(re.findall(r'environ\.get\("(COVEY_\w+)', source)) - {
        "COVEY_GANG",
        "COVEY_METRICS",
        "COVEY_RANK",
        "COVEY_RESTART",
    }
    assert len(read) > 5
    assert read == set(re.findall(r"\| `(COVEY_\w+)`", PAGES["setup"].read_text()))


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_somewhere(name):
    text = PAGES[name].read_text()
    for target, anchor in re.findall(
        r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
    ):
        path = PAGES[name].parent / (target or PAGES[name].name)
        assert path.exists()
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles], target


@pytest.mark.parametrize("name", PAGES)
def test_the_options_in_the_text_exist(name):
    for command, rest in re.findall(r"`(covey \w+)( [^`]*)`", PAGES[name].read_text()):
        known = [
            flag for each in COMMANDS if each.startswith(command) for p in COMMANDS[each].params for flag in p.opts
        ]
        assert {*re.findall(r"(?<![\w-])--?[a-z][\w-]*", rest)} <= {*known, "--help"}, command + rest


def test_the_readme_links_to_every_page():
    readme = PAGES["README"].read_text()
    assert [name for name in PAGES if name != "README" and f"(docs/{name}.md)" not in readme] == []


class Page:
    """Hands out a page's examples in their order."""

    def __init__(self, name, project, request):
        self.left = deque(examples(name))
        self.project = project
        self.fixture = request.getfixturevalue
        self.spellings = {}
        self.servers = []
        self.text = PAGES[name].read_text()
        self.printed = ""

    def take(self, language):
        assert self.left[0][0] == language
        text = self.left.popleft()[1]
        for old, new in self.spellings.items():
            text = text.replace(old, str(new))
        return text

    def files(self, content, *names):
        for name in names:
            self.project.write(name, content, executable=content.startswith("#!"))

    def suite(self, before="", text=None):
        text = f"{before}\n{text or self.take('toml')}"
        assert not schema_errors(text)
        return self.project.suite(text)

    def shell(self, *statuses):
        """Runs the next shell example. Each line has a status, `...` if it serves, or None if other tests run it."""
        lines = self.take("sh").splitlines()
        for line, status in zip(lines, statuses, strict=True):
            if status is ...:
                self.servers.append(subprocess.Popen(["bash", "-c", f"exec {line}"], stdout=subprocess.PIPE))
                assert self.servers[-1].stdout.readline()
            elif status is not None:
                done = subprocess.run(["bash", "-c", line], stdin=subprocess.DEVNULL, capture_output=True, text=True)
                assert done.returncode == status, f"{line}\n{done.stdout}{done.stderr}"
                self.printed += done.stdout + done.stderr
            elif "covey " in line and "--on mpi" not in line:
                parse(line[line.index("covey ") :])

    def check_output_shown(self):
        """Checks that what the page shows as output has been printed, apart from times and commits."""
        varying = re.compile(r"\b(\d+m)?[\d.]+m?s\b|\b(?=\w*[a-f])[0-9a-f]{10}\b|^\d{10}\b", re.MULTILINE)
        shown = "".join(re.findall(r"^```text\n(.*?)^```", self.text, re.MULTILINE | re.DOTALL))
        assert shown
        for line in varying.sub("", shown).splitlines():
            assert line.startswith(("$ ", "...")) or line in varying.sub("", self.printed), self.printed

    def python(self, before="", after=""):
        script = f"import os, subprocess, covey\n{before}\n{self.take('python')}\n{after}"
        return subprocess.check_output([sys.executable, "-c", script], text=True)

    def stop_servers(self):
        while self.servers:
            server = self.servers.pop()
            server.terminate()
            server.communicate()


def tutorial_project(page):
    require("cmake", "make", "gcc")
    shutil.copytree(REPOSITORY / "examples/tutorial", page.project.folder, dirs_exist_ok=True)


def of_readme(page):
    tutorial_project(page)
    page.files("unsigned average(unsigned a, unsigned b) { return (a + b) / 2; }", "average.c")
    subprocess.run("cmake -S . -B build && cmake --build build", shell=True, check=True)
    page.printed += page.project.covey("run", "--tests", "ctest=build").out
    page.shell(None, 0, None)
    page.suite(text="tasks.t.run = 'test ! -e broken'").run()
    page.files("", "broken")
    page.shell(0, 1, 1, 1, None, None, None, 1)
    page.check_output_shown()


def of_tutorial(page):
    require("git", "clang")
    require_observation()
    tutorial_project(page)
    for who, what in itertools.product(("AUTHOR", "COMMITTER"), ("NAME", "EMAIL")):
        page.fixture("monkeypatch").setenv(f"GIT_{who}_{what}", "test")
    page.shell(None, 0, 0, 0)
    page.suite()
    page.shell(0, 0)
    page.shell(0)
    page.shell(0, 0, 1)
    page.shell(1, 0, 0)
    page.shell(1, 0, 0)
    page.check_output_shown()


def of_cmake(page):
    tutorial_project(page)
    subprocess.run("cmake -S . -B build && cmake --build build", shell=True, check=True)
    page.shell(0, 0, 0)
    page.suite()
    page.shell(0, 0, 0)
    assert "4 pass" in page.printed.splitlines()[-1]


def of_pytest(page):
    page.files(
        "import os\ndef test_read(): pass\ndef test_new_syntax(): assert 'OLD' not in os.environ", "tests/test_a.py"
    )
    page.shell(0, 0, 0)
    page.files(f'#!/bin/sh\nOLD=1 exec {sys.executable} "$@"', "bin/python3.11")
    page.files(f'#!/bin/sh\nexec {sys.executable} "$@"', "bin/python3.12")
    page.suite()
    page.shell(0, 0)
    assert "xfail -> pass" in page.printed


def of_compiler(page):
    require("gcc", "tcc", "lit")
    page.files(
        "import lit.formats\nconfig.name = 'x'\nconfig.test_format = lit.formats.ShTest()\nconfig.suffixes = ['.t']",
        "test/lit.cfg",
    )
    for name, script in {"good": "RUN: true", "bad": "RUN: false", "known": "RUN: false\nXFAIL: *"}.items():
        page.files(script + "\n", f"test/{name}.t")
    found = verdicts(page.suite().run("-s", "opt=-O2"))
    assert found == {"x :: good.t": "pass", "x :: bad.t": "fail", "x :: known.t": "xfail"}
    page.files(MAIN, "tests/sort.c")
    page.files("_Complex double z;\n" + MAIN, "tests/complex.c")
    page.suite()
    page.shell(1, 0, 0, 0, 0)


def of_existing_suites(page):
    require("cmake", "ninja", "gcc", "clang")
    page.files("def test(): pass", "tests/test_a.py")
    page.files("project(p C)\nenable_testing()\nadd_test(NAME t COMMAND true)", "CMakeLists.txt")
    page.spellings = {'"python3.11", "python3.12"': f'"{sys.executable}"'}
    assert [task["verdict"] for task in page.suite().run().tasks if task["test"]] == ["pass"] * 3


def of_adapters(page):
    assert page.python(after="print(Scripts.__abstractmethods__)") == "frozenset()\n"


def of_cache(page):
    require("gcc", "ld")
    page.files(MAIN, "a.c", "include/a.h")
    for _ in ("observed", "declared"):
        project = page.suite("axes = { cc = ['gcc'], prog.glob = '*.c' }")
        assert [project.run().only["cached"] for _ in "12"] == [False, True]


def of_clusters(page):
    require_modules("distributed", "cryptography")
    page.suite(text="tasks.t.run = 'true'")
    page.spellings = {"0.0.0.0": "127.0.0.1", "scp": "cp", " lab1:": " .", "ssh lab1 ": "", "\n\n": "\n"}
    page.shell(..., 0, ..., 0, 0)
    page.stop_servers()
    client = "import distributed; client = distributed.Client(processes=False, protocol='tcp', host='127.0.0.1', dashboard_address=None)"
    assert page.python(client, "print(run.ok)") == "True\n"
    page.spellings = {"mpiexec -n 9": shlex.join(mpiexec(2))}
    page.shell(0)
    page.shell(None)
    recipes = re.findall(r"\S+\.sbatch", page.take("sh"))  # test_slurm.py runs them
    assert all((REPOSITORY / path).exists() for path in recipes)


def of_command_line(page):
    require("gcc", "tcc", "git")
    page.files(MAIN, "tests/a.c")
    page.files("{}", "a.json")
    subprocess.run("git init -q && git add a.json", shell=True, check=True)
    page.shell(0, 0)


def of_daily_loop(page):
    page.files("", "known.txt")
    project = page.suite(
        text="""
        axes.cc = ["gcc", "tcc"]
        tasks.t = { run = "test {cc} = gcc", rules = [{ when.listed = "known.txt", xfail = "known" }] }
    """
    )
    project.run()
    page.shell(0, 0)
    for _ in "23":
        covey.write_json(covey.run(), "baseline.jsonl")
    page.shell(0, 0, 0, 0)


def of_why(page):
    suite = """
        axes.cc = ["gcc", "tcc"]
        tasks.exec.run = "test {cc} = gcc || test ! -e broken"
        tasks.train.run = "echo loss 0.5 >{metrics}"
    """
    repository = Repository(page.project)
    page.files("", "flaky.txt")
    for files in ({"covey.toml": suite}, {"broken": ""}):
        repository.commit(files)
        page.project.run()
    page.shell(0, 0, 0, 0, 0)
    page.files("exec[cc=tcc]", "flaky.txt")
    assert page.suite(suite).run().verdicts["exec[cc=tcc]"] == "quarantined"


def of_ci(page):
    page.suite(text='axes.n.range = [1, 5]\ntasks.t.run = "echo {n}"')
    page.shell(0, 0, 0, 0, 0, 0)


def of_devices(page):
    require("gcc", "aarch64-linux-gnu-gcc", "qemu-aarch64")
    page.files(MAIN, "main.c")
    folder = page.project.folder.parent / "pi"
    folder.mkdir()
    with sshd(folder) as settings:
        page.spellings = {
            'kind = "ssh"\nhost = "pi.local"\n': declaration("pi", kind="ssh", **settings).partition("\n")[2]
        }
        project = page.suite()
        outcome = project.run("-k", "*target=host*", "-k", "*target=arm*")
        assert outcome.status == 0
        assert len(outcome.tasks) == 4
        assert len(project.ids()) == 5
        options = [*settings["options"], "-p", str(settings["port"]), "-i", settings["identity_file"]]
        page.spellings = {
            " [--discover] [--on WHERE]": "",
            "ssh {device.host}": f"ssh {shlex.join(options)} {{device.host}} true",
        }
        page.shell(0, 0, 0)
        page.spellings = {'"ssh",': f'"ssh", *{options!r},', "uptime": "echo up"}
        assert page.python() == "up\n"


def of_drivers(page):
    require("qemu-system-aarch64")
    assert [device.state for device in covey.list_devices(page.suite().folder)] == ["free"]
    page.files('#!/bin/sh\necho $WINEPREFIX "$@"', "bin/wine")
    page.files(f"import covey\n{page.take('python')}", "site/wine.py")
    page.files("Name: wine\nVersion: 1", "site/wine-1.dist-info/METADATA")
    page.files("[covey.drivers]\nwine = wine:Wine", "site/wine-1.dist-info/entry_points.txt")
    page.fixture("monkeypatch").setenv("PYTHONPATH", str(page.project / "site"))
    page.files("devices.w = { kind = 'wine', bottle = 'b' }\ntasks.t = { run = ['a.exe'], device = 'w' }", "w.toml")
    assert page.project.covey("run", "w.toml").status == 0
    assert page.project.stdout("t") == b"b a.exe\n"
    assert '"bottle"' in page.project.covey("schema").out


def of_figures(page):
    assert page.take("sh").startswith("covey run examples/cpython &&")  # see test_project.py


def of_gangs(page):
    page.files("import os; assert int(os.environ['RANK']) < int(os.environ['WORLD_SIZE'])", "allreduce.py")
    assert set(page.suite().run("-j2").verdicts.values()) == {"pass"}
    page.files("#!/bin/sh\n", "train", "allreduce")
    page.files("import json, os; assert json.loads(os.environ['TF_CONFIG'])['task']['index'] < 2", "train.py")
    page.spellings = {"7001": free_port()}
    assert page.suite().run("-j7").status == 0
    require_modules("zmq")
    page.files(page.take("python"), "member.py")
    assert page.project.task("run = 'python3 member.py'\ngang.roles = { server = 1, worker = 1 }", "-j2").status == 0


def of_judging(page):
    page.files("bad\n", "wrong/c/p.out")
    assert (
        page.suite("axes = { cc = ['c'], prog = ['p.c'] }\n[tasks.t]\nrun = 'echo bad'").run().only["verdict"]
        == "xfail"
    )
    writers = [
        "echo 1..1; echo ok a",
        """echo '<testsuite><testcase name="a"/></testsuite>' >{scratch}/r.xml""",
        """mkdir -p target/surefire-reports; echo '<testsuite><testcase name="a"/></testsuite>' >target/surefire-reports/TEST-A.xml""",
        "echo a: ok",
    ]
    for line, writer in zip(page.take("toml").splitlines(), writers, strict=True):
        assert page.suite(f"[tasks.t]\nrun = '''{writer}'''", line).run().cases == {"a": "pass"}


def of_comparison(page):
    require("gzip")
    page.files("text", "logs/a b.txt")
    page.shell(0)
    assert (page.project / "a b-9.gz").exists()


def of_python(page):
    assert sorted(page.python().splitlines()) == ["odd[n=1] pass", "odd[n=2] fail", "odd[n=3] pass"]


def of_server(page):
    server = page.fixture("server")
    server.accounts.add("ci", False)
    page.suite(text="tasks.t.run = 'true'")
    page.spellings = {"https://covey.example:8470": server.url, "URL": server.url, " 12": " 2"}
    page.shell(0, 0, 0, 0, 0)
    assert "TaskEnded" in page.python()


def of_services(page):
    require("curl")
    page.fixture("monkeypatch").setenv("no_proxy", "127.0.0.1")
    assert page.suite().run().status == 0
    page.files("#!/bin/sh\necho port 5432; exec sleep 99", "db")
    assert page.python() == "5432\n"
    page.spellings = {"9190": free_port(), "9090": free_port()}
    page.shell(..., ..., 0)
    assert "ios_server" in compile(page.take("python"), "services.md", "exec").co_names  # see test_services.py


def of_isolation(page):
    require_isolation()
    page.suite()
    assert page.project.run().status == 0
    assert not (page.project / "beside-the-suite").exists()
    page.shell(None)


def of_serving(page):
    require("curl")
    require_modules("litestar")
    require_isolation()
    port = free_port()
    page.spellings = {"/srv/covey --isolate": f"state --port {port} --isolate", "/srv/covey  ": "state >token"}
    page.shell(None, 0, ..., None)
    page.fixture("monkeypatch").setenv("COVEY_TOKEN", (page.project / "token").read_text().strip())
    covey.run(covey.Suite().task("t", run="true"), on=f"http://127.0.0.1:{port}")
    page.spellings = {"curl": "curl --noproxy '*' -f -o r.xml", "$URL": f"127.0.0.1:{port}", "/12/": "/1/"}
    page.shell(0)
    assert "<testcase" in (page.project / "r.xml").read_text()


def of_setup(page):
    page.shell(0)
    assert page.suite().run().status == 0
    assert (page.project / "covey.schema.json").stat().st_size


def of_suites(page):
    page.files("", "tests/a.c", "tests/slow/b.c")
    page.files("-x", "tests/a.args")
    ids = page.suite("tasks.t.run = 'true {std} {cc.cmd} {seed} {args}'").ids()
    assert len(ids) == 8
    assert ids[0] == "t[args=-x,cc=gcc,prog=tests/a.c,seed=1,std=c99]"
    matrix = "axes = { cc = ['tcc'], prog = ['t/big.c'] }\n[tasks.exec]\nresults.format = 'tap'\n"
    assert page.suite(matrix + "run = 'echo 1..1; echo not ok atomic {cc} {prog}'").run().only["verdict"] == "xfail"


def of_sweeps(page):
    page.files("name,kernel\na,rbf\nb,poly\n", "configs.csv")
    page.files("#!/bin/sh\necho loss=$4", "train")
    page.files("#!/bin/sh\ncp $1 $2", "plot")
    page.suite()
    page.shell(0, 0, 0, 0)
    assert len(covey.open_run().result("plot").read_file("loss.png").splitlines()) == 21


def of_metrics(page):
    page.suite(text="axes.opt = ['O2', 'O3']\ntasks.time.run = 'true {opt}; echo ms 5 >>{metrics}'")
    page.shell(0, 0, 0, 0)


def of_long_tasks(page):
    page.files("print('loss=1')", "train.py")
    page.suite()
    page.shell(0, 0, 0, 0)


def of_trees(page):
    require("gcc")
    page.files(MAIN, "main.c")
    axes = "axes = { cc = ['gcc'], input = [1, 2], prog = ['main.c'] }"
    assert [[*page.suite(axes).run().verdicts.values()] for _ in "12"] == [["pass"] * 4, ["pass"] * 2]
    page.files(page.take("json"), "lines")
    page.files("#!/bin/sh\n", "unit")
    page.files('#!/bin/sh\ntest -e "$1"', "check")
    assert [*page.project.task("run = 'touch {out}/lib.a; cat lines >{children}'").verdicts.values()] == ["pass"] * 3


def of_workers(page):
    page.files("#!/bin/sh\n", "train.sh")
    page.fixture("monkeypatch").setenv("COVEY_LABELS", "gpu=h100 os=linux")
    assert page.suite().run().status == 0
    require("micromamba")
    require_modules("uv")
    page.files("import iniconfig", "train.py")
    page.files("iniconfig", "requirements.txt")
    page.files("[project]\nname = 'p'\nversion = '1'\ndependencies = ['iniconfig']", "pyproject.toml")
    page.files("channels: [conda-forge]\ndependencies: [python=3.12, iniconfig]", "environment.yml")
    subprocess.run(["uv", "lock", "--quiet"], check=True)
    page.suite()
    assert covey.run(ship=True).counts == {"pass": 3}
    page.files("#!/bin/sh\nexit 9", "bin/nvidia-smi")
    assert covey.check(page.suite("tasks.t.run = 'true'").folder)[0].checks["cuda"] == "exit status 9"
    page.shell(0, None)


def of_ssh(page):
    page.files("lab1\n", "hosts.txt")
    page.suite(text="tasks.t.run = 'true'")
    page.spellings = {"me@": ""}
    with this_machine(page.project, page.fixture("monkeypatch")):
        page.shell(0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in sorted(PAGES) if examples(name)])
def test_the_examples_of_a_page_run(project, monkeypatch, request, name):
    monkeypatch.setenv("PATH", f"{project / 'bin'}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    page = Page(name, project, request)
    try:
        globals()[f"of_{name.lower().replace('-', '_')}"](page)
    finally:
        page.stop_servers()
    assert not page.left
    wait_until(lambda: name == "server" or not project.processes())
