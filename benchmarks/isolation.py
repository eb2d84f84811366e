"""The cost of a sandbox for each task, beside that of bubblewrap alone."""

from measure import CORES, COVEY, TRUE, in_turns, main, measure, print_ratios

TASKS = 2000
BUBBLEWRAP = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]


def sandboxes(folder):
    print(f"{TASKS:,} × {TRUE}, each in a sandbox")
    (folder / "numbers").write_text("".join(f"{n}\n" for n in range(TASKS)))
    task = f'[axes]\nn = {{ range = [1, {TASKS}] }}\n[tasks.t]\nrun = ["{TRUE}", "{{n}}"]\n'
    (folder / "plain.toml").write_text(task)
    (folder / "limited.toml").write_text(f'{task}memory = "100M"\n')
    contenders = {
        "bubblewrap": lambda: measure(["xargs", f"-P{CORES}", "-n1", *BUBBLEWRAP, TRUE], folder, "numbers"),
        "covey": lambda: measure([COVEY, "run", "--isolate", "plain.toml"], folder),
        "covey, with `memory`": lambda: measure([COVEY, "run", "--isolate", "limited.toml"], folder),
    }
    print_ratios(in_turns(contenders, 3), "bubblewrap")


if __name__ == "__main__":
    main(sandboxes)
