"""How time and memory grow when the work is ten times as large. Name parts to run only those.

Time is the CPU's, of covey and its tasks. Work that is linear shows 10, or less where starting up counts.
"""

import json
import os

from measure import BIN, COVEY, TRUE, main, measure_with_peak

import covey

ALL_REPORTS = "--json r.jsonl --junit r.xml --html r.html"


def compare(folder, title, size, prepare, *commands, launcher=()):
    """`prepare` fills a folder for a size. The commands run there in order."""
    print(f"{title}: {size:,} and {size * 10:,}", flush=True)
    usages = []
    for count in (size, size * 10):
        (place := folder / f"{len([*folder.iterdir()])}").mkdir()
        prepare(place, count)
        usages.append([measure_with_peak([*launcher, COVEY, *command.split()], place) for command in commands])
    for command, small, large in zip(commands, *usages, strict=True):
        print(
            f"  {command.replace(ALL_REPORTS, '(3 files)'):<28}{small.cpu_seconds:6.2f} to {large.cpu_seconds:6.2f} s"
            f" {large.cpu_seconds / small.cpu_seconds:5.1f} ×{small.peak_bytes / 1e6:7.0f} to"
            f" {large.peak_bytes / 1e6:4.0f} MB {large.peak_bytes / small.peak_bytes:5.1f} ×",
            flush=True,
        )


def suite(place, text):
    (place / "covey.toml").write_text(text)


def lines(path, texts):
    path.write_text("".join(f"{text}\n" for text in texts))


def children(place, count):
    lines(place / "children", (json.dumps({"name": f"c{n}", "run": [TRUE]}) for n in range(count)))
    suite(place, 'tasks.parent.run = "cat children >{children}"')


def listed_cases(place, count):
    outcomes = (f"{'ok' if n % 100 else 'not ok'} {n + 1} - group{n // 10}.c{n}" for n in range(count))
    lines(place / "tap", [f"1..{count}", *outcomes])
    lines(place / "known", (f"t::group{n // 10}.c{n}" if n % 200 else f"t::*.c{n}" for n in range(0, count, 100)))
    rule = '{ when.listed = "known", xfail = "known" }'
    suite(place, f'tasks.t = {{ run = "cat tap", results.format = "tap", rules = [{rule}] }}')


def tasks(folder):
    def grouped(place, count):
        lines(place / "known", (f"t[a=*,n={n}]" for n in range(0, count // 10, 2)))
        suite(
            place,
            f"""
            axes = {{ n.range = [0, {count // 10 - 1}], a.range = [1, 10] }}
            tasks.build.run = ["{TRUE}", "{{n}}"]
            tasks.all.needs = "t"
            [tasks.t]
            run = ["{TRUE}", "{{a}}", "{{n}}"]
            needs = "build"
            rules = [{{ when.listed = "known", skip = "known" }}]
            """,
        )

    def chain(place, count):
        links = (f't{n} = {{ run = ["{TRUE}"], needs = "t{n - 1}" }}\n' for n in range(1, count))
        suite(place, f'[tasks]\nt0.run = ["{TRUE}"]\n{"".join(links)}')

    def demands(place, count):
        suite(place, f'axes.n.range = [10001, {10000 + count}]\ntasks.t = {{ run = ["{TRUE}"], memory = "{{n}}K" }}')

    reading = ("run", "run --resume", "list", f"report {ALL_REPORTS}", "diff 1 1", "rm 1")
    compare(folder, "tasks with needs, a group and a list of patterns", 2000, grouped, *reading)
    compare(folder, "tasks in one chain of needs", 500, chain, "run", "run")
    compare(folder, "children of one task", 1000, children, "run", "run --resume")
    compare(folder, "tasks that wait for memory, each for another amount", 500, demands, "run --memory 20000K")


def needs(folder):
    def all_to_all(place, count):
        suite(
            place,
            f"""
            axes = {{ a.range = [1, {count}], b.range = [1, {count}] }}
            tasks.build.run = ["{TRUE}", "{{a}}"]
            tasks.own.run = ["{TRUE}", "{{b}}"]
            tasks.test = {{ run = ["{TRUE}", "{{b}}"], needs = ["build", "own"] }}
            """,
        )

    commands = ("run -q", "run -q --resume", "list -t test")
    compare(folder, "N tasks that each need the same N, and one of their own", 1000, all_to_all, *commands)


def rules(folder):
    def ruled(condition):
        def prepare(place, count):
            task = f'axes.n.range = [1, {count}]\n[tasks.t]\nrun = ["{TRUE}", "{{n}}"]\nskip = "only planned"'
            each = (f'[[tasks.t.rules]]\nwhen.n = "{condition.format(n)}"\ntimeout = 5' for n in range(1, count, 4))
            lines(place / "covey.toml", [task, *each])

        return prepare

    compare(folder, "tasks with a rule for every fourth", 4000, ruled("{}"), "run -q", "run -q --resume", "list")
    compare(folder, "the same with patterns, most of which match nothing", 4000, ruled("{}?"), "run -q")


def cases(folder):
    reading = ("run", "run", f"report {ALL_REPORTS}", "diff", "show t")
    compare(folder, "cases of one task, 1% of them listed by id or pattern", 20_000, listed_cases, *reading)


def output(folder):
    def printed(place, count):
        run = f"yes a line of some length, as logs have | head -c {count}000000; echo; echo loss=1"
        suite(place, f"tasks.t = {{ run = '{run}', metrics.loss = 'loss=(.*)' }}")

    def compared(place, count):
        lines(place / "expected", (f"line {n} at 0x{n:x}" for n in range(count)))
        fields = "expect = 'expected', scrub = [['0x.*', '']], xfail = 'differs'"
        suite(place, f"tasks.t = {{ run = 'sed s/7.at/seven/ expected', {fields} }}")

    compare(folder, "megabytes of output, searched for a metric", 30, printed, "run", "show t")
    compare(folder, "lines of output, a tenth of which differ", 15_000, compared, "run", "show t")


def files(folder):
    def prepare(place, count):
        for n in range(count):
            (path := place / f"in/{n // 100}/{n}").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"file {n}\n")
        suite(
            place,
            """
            defaults = { cache = true, tools = [] }
            tasks.copy = { run = "cp -r in {out}", inputs = "in/**" }
            tasks.read = { run = "ls -R {needs.copy}", needs = "copy" }
            """,
        )

    compare(folder, "files, read and kept", 1000, prepare, "run", "run", "fetch 1 fetched", "rm 1 2", "clean")
    mpiexec = (BIN / "mpiexec", "-n", "2")
    compare(folder, "files, sent to a worker and back", 1000, prepare, "run --on mpi --ship", launcher=mpiexec)


def runs(folder):
    os.environ["COVEY_KEEP_RUNS"] = "10000"

    def prepare(place, count):
        suite(place, f'axes.n.range = [1, 100]\ntasks.t = {{ run = ["{TRUE}", "{{n}}"], skip = "only stored" }}')
        for _ in range(count):
            covey.run(place, state=place / ".covey")

    compare(folder, "stored runs of 100 tasks", 100, prepare, "runs", "diff", "show t[n=1]", "run", "clean --keep 1")


def largest(folder):
    """The work whose memory grows with its size."""

    def needy(place, count):
        axes = f"axes = {{ n.range = [1, 1000], a.range = [1, {count // 1000}] }}"
        task = f'tasks.t = {{ run = ["{TRUE}", "{{a}}", "{{n}}"], needs = "build" }}'
        lines(place / "covey.toml", [axes, f'tasks.build.run = ["{TRUE}", "{{n}}"]', task, 'tasks.all.needs = "t"'])

    compare(
        folder, "tasks that need one of 1,000 builds, in a group", 100_000, needy, "run", "run --resume", "diff 1 1"
    )
    compare(folder, "cases of one task", 100_000, listed_cases, "run --json r.jsonl --junit r.xml")
    compare(folder, "children of one task", 10_000, children, "run")


if __name__ == "__main__":
    main(tasks, needs, rules, cases, output, files, runs, largest)
