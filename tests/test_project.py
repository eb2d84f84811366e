"""The examples, and covey as it is installed."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import REPOSITORY, missing, require, require_modules
from support.runners import use_this_python

import covey

EXAMPLES = REPOSITORY / "examples"


@pytest.mark.slow
def test_every_benchmark_loads():
    require_modules("distributed", "litestar", "zmq")
    folder = REPOSITORY / "benchmarks"
    names = sorted(path.stem for path in folder.glob("*.py"))
    assert "speed" in names
    subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], cwd=folder, check=True)


def test_the_shells_example_passes(project):
    assert project.run(EXAMPLES / "shells", "--state", "state").status == 0


def test_the_compilers_example_passes_but_for_its_known_failure(project):
    require("gcc", "clang", "tcc")
    outcome = project.run(EXAMPLES / "compilers", "--state", "state", "-s", "opt=-O2")
    assert len(outcome.tasks) == 15
    assert {id: verdict for id, verdict in outcome.verdicts.items() if verdict != "pass"} == {
        "exec[cc=tcc,opt=-O2,prog=programs/complex.c]": "xfail"
    }


@pytest.mark.slow
def test_the_devices_example_passes_on_its_devices(project):
    require("gcc", "aarch64-linux-gnu-gcc", "qemu-aarch64")
    outcome = project.run(EXAMPLES / "devices", "--state", "state")
    assert outcome.status == 0
    assert sum(bool(task["device"]) for task in outcome.tasks) == 5


@pytest.mark.slow
def test_the_incremental_example_reruns_only_what_an_edit_touched(project):
    require("gcc", "clang", "tcc")
    shutil.copytree(EXAMPLES / "incremental", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".covey"))

    def ran():
        outcome = project.run()
        assert outcome.status == 0
        return [task["id"] for task in outcome.tasks if task["attempts"] and not task["cached"]]

    everything = ran()
    builds = [f"build[cc={cc}]" for cc in ("gcc", "clang", "tcc")]
    assert everything[:3] == builds
    assert len(everything) == 12
    assert ran() == []
    project.write("cases/sum.in", "1 2 +\n3 4 + 5 +  \n")
    assert ran() == [id for id in everything if "sum.in" in id]
    source = (project / "src/calc.c").read_text()
    project.write("src/calc.c", source + "/* The programs come out the same. */\n")
    assert ran() == builds
    project.write("src/calc.c", source.replace("DEPTH = 64", "DEPTH = 32"))
    assert ran() == everything


@pytest.mark.slow
def test_the_sweep_example_goes_from_its_sheet_to_a_plot(project, monkeypatch):
    require_modules("sklearn", "matplotlib", "pandas")
    use_this_python(monkeypatch)
    outcome = project.run(EXAMPLES / "sweep", "--state", "state", "--sample", "4")
    assert (outcome.status, len(outcome.tasks)) == (0, 5)
    assert covey.open_run(state="state").result("plot").read_file("accuracy.png").startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_checkpoint_example_ends_as_if_it_had_not_been_killed(project, monkeypatch):
    require_modules("torch")
    use_this_python(monkeypatch)
    result = covey.run(EXAMPLES / "checkpoint", state="state").result("train")
    assert (result.verdict, result.attempt(1).signal) == ("flaky", 9)
    whole = subprocess.check_output([sys.executable, EXAMPLES / "checkpoint/train.py", "."]).splitlines()
    assert result.stdout.splitlines() == [b"going on after epoch 8", *whole[8:]]


@pytest.mark.slow
def test_the_benchmark_example_compares_its_compilers(project):
    require("gcc", "clang")
    assert covey.run(EXAMPLES / "benchmark", state="state", tasks="time", repeat=6).ok
    times = covey.compare("cc=gcc", "cc=clang", metric="ms", state="state")
    assert [cell.samples for cell in times.cells] == [(6, 6)] * 3
    assert [cell.id for cell in covey.compare("cc=gcc", "cc=clang", metric="bytes", state="state").cells] == ["build"]


@pytest.mark.slow
def test_the_cpython_example_agrees_with_cpythons_runner(project):
    if not subprocess.check_output([sys.executable, EXAMPLES / "cpython/interpreters.py"]):
        missing("a Python with its test package")
    outcome = project.run(EXAMPLES / "cpython", "--state", "state", "-s", "mod=test_bool,test_unpack,test_glob")
    assert outcome.status == 0
    assert len(outcome.cases) > 30
    subprocess.run([sys.executable, EXAMPLES / "cpython/check_counts.py", "state"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_covey_works_outside_the_checkout(project, route):
    require("git")
    source = project / "source"
    shutil.copytree(REPOSITORY / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    if route == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
        (package,) = (source / "dist").iterdir()
        with zipfile.ZipFile(package) as wheel:
            assert "covey/py.typed" in wheel.namelist()
    else:
        commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm copy"
        subprocess.run(commit, shell=True, cwd=source, check=True)
        package = f"git+file://{source}"
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site", package]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree(source)
    environment = {**os.environ, "PYTHONPATH": str(project / "site")}
    where = subprocess.check_output([sys.executable, "-c", "import covey; print(covey.__file__)"], env=environment)
    assert where.decode().startswith(str(project / "site"))
    for command in ("init", "run"):
        subprocess.run([project / "site/bin/covey", command], env=environment, check=True)
