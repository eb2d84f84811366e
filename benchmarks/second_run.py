"""What history and the cache save on a second run. Name parts to run only those."""

import shutil
import time

from measure import COVEY, TRUE, main, measure

SLEEPS = [0.2] * 160 + [1] * 8 + [6] * 4
SLOTS = 8


def order(folder):
    bound = max(sum(SLEEPS) / SLOTS, *SLEEPS)
    print(f"160 × 0.2 s, 8 × 1 s, 4 × 6 s, long ones last, {SLOTS} slots; the lower bound is {bound:.0f} s")
    (folder / "sleeps").write_text("".join(f"{seconds}\n" for seconds in SLEEPS))
    (folder / "jobs").write_text("".join(f'{{"name": {n}, "seconds": {s}}}\n' for n, s in enumerate(SLEEPS)))
    (folder / "covey.toml").write_text(
        'axes.job = { lines = "jobs", json = true }\ntasks.t.run = ["sleep", "{job.seconds}"]'
    )
    contenders = {
        "xargs": ["xargs", f"-P{SLOTS}", "-n1", "sleep"],
        "GNU parallel": ["parallel", f"-j{SLOTS}", "sleep"],
        "covey, first run": [COVEY, "run", f"-j{SLOTS}"],
        "covey, second run": [COVEY, "run", f"-j{SLOTS}"],
        "covey, third run": [COVEY, "run", f"-j{SLOTS}"],
    }
    for name, command in contenders.items():
        if shutil.which(command[0]):
            seconds = measure(command, folder, "sleeps").seconds
            print(f"  {name:<24}{seconds:9.3f} s {seconds / bound:6.3f} × the bound")


def page(folder):
    from playwright.sync_api import sync_playwright

    print("the HTML report, beside the same page with 100 tasks")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for count in (1, 1000):
            measure([COVEY, "run", "--html", "r.html", "-a", f"a=1..{count}", "-a", "b=1..100", "--", TRUE], folder)
            tab, started = browser.new_page(), time.perf_counter()
            tab.goto((folder / "r.html").as_uri())
            tab.screenshot()
            loaded = time.perf_counter()
            tab.fill("#search", "b=5")
            tab.screenshot()
            times = f"shown in {loaded - started:.2f} s, filtered in {time.perf_counter() - loaded:.2f} s"
            print(f"  {count * 100:>7,} tasks: {(folder / 'r.html').stat().st_size / 1e6:.1f} MB, {times}")
        browser.close()


if __name__ == "__main__":
    main(order, page)
