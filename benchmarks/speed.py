"""covey's cost for each task, beside xargs, GNU parallel and lit. Name parts to run only those."""

import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measure import BIN, CORES, COVEY, TRUE, in_turns, main, measure, measure_with_peak, print_ratios, xargs

import covey

LIT_CONFIG = """
from true_format import TrueFormat
config.name = "true"
config.test_format = TrueFormat()
"""
# lit at its quickest: no file for each test, and no shell.
LIT_FORMAT = f"""
import lit.formats, lit.Test, lit.util
class TrueFormat(lit.formats.TestFormat):
    def getTestsInDirectory(self, suite, path, lit_config, config):
        return (lit.Test.Test(suite, (*path, str(n)), config) for n in range(20_000))
    def execute(self, test, lit_config):
        out, err, status = lit.util.executeCommand([{TRUE!r}, test.path_in_suite[-1]])
        return lit.Test.Result(lit.Test.FAIL if status else lit.Test.PASS, out + err)
"""


def covey_true(folder, count):
    def run():
        usage = measure([COVEY, "run", "-a", f"n=1..{count}", "--", TRUE, "{n}"], folder)
        assert covey.open_run(state=folder / ".covey").counts == {"pass": count}
        return usage

    return run


def peers(folder):
    print(f"20,000 × {TRUE} on {CORES} cores")
    contenders = {"xargs": xargs(folder, 20_000), "covey": covey_true(folder, 20_000)}
    print_ratios(in_turns(contenders, 5), "xargs")
    del contenders["covey"]
    if (BIN / "lit").exists():
        (folder / "lit").mkdir()
        (folder / "lit/lit.cfg").write_text(LIT_CONFIG)
        (folder / "true_format.py").write_text(LIT_FORMAT)
        contenders["lit"] = lambda: measure(["env", "PYTHONPATH=.", BIN / "lit", f"-j{CORES}", "-s", "lit"], folder)
    if shutil.which("parallel"):
        contenders["GNU parallel"] = lambda: measure(["parallel", f"-j{CORES}", TRUE], folder, "20000.txt")
    print_ratios(in_turns(contenders, 1), "xargs")
    for name in {"lit", "GNU parallel"} - contenders.keys():
        print(f"  {name} is not installed")


def scale(folder):
    print("200,000 tasks, between runs of 20,000")
    small = [covey_true(folder, 20_000)().seconds / 20_000 for _ in range(2)]
    large = covey_true(folder, 200_000)().seconds / 200_000
    small += [covey_true(folder, 20_000)().seconds / 20_000 for _ in range(2)]
    print(f"  {large * 1e6:.0f} µs a task, {large / statistics.mean(small):.2f} × the cost at 20,000")


def million(folder):
    print("a suite of 1,000,000 tasks, run to its end")
    (folder / "covey.toml").write_text(
        f"""
        axes = {{ a.range = [1, 1000], b.range = [1, 1000] }}
        [tasks.t]
        run = ["{TRUE}", "{{a}}", "{{b}}"]
        rules = [{{ when = {{ a = 1, b = 1 }}, run = ["touch", "first"] }}]
        """
    )
    started = time.time()
    usage = measure_with_peak([COVEY, "run", "--json", "r.jsonl", "--junit", "r.xml"], folder)
    assert covey.open_run(state=folder / ".covey").counts == {"pass": 1_000_000}
    print(f"  first task after {(folder / 'first').stat().st_mtime - started:.2f} s; all after {usage.seconds:.0f} s")
    print(f"  largest process {usage.peak_bytes / 1e6:.0f} MB, with both reports written")


def one(folder):
    print("a run of one task, in a store whose history has 5,000 others")
    covey.run(covey.Suite(folder).axis("n", range(5000)).task("red", run="false {n}"), state=folder / ".covey")
    (folder / "covey.toml").write_text(f'tasks.t.run = ["{TRUE}"]')
    subprocess.run([sys.executable, "-m", "compileall", "-q", Path(covey.__file__).parent], check=True)
    contenders = {
        "python -c pass": lambda: measure([sys.executable, "-c", "pass"], folder),
        "covey": lambda: measure([COVEY, "run"], folder),
    }
    print_ratios(in_turns(contenders, 40), "python -c pass")


if __name__ == "__main__":
    main(one, peers, scale, million)
