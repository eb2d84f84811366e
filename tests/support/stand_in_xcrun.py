"""Stands in for `xcrun simctl`. Each simulator is a folder below $SIMULATORS, and the errors are the real one's."""

import json
import os
import plistlib
import shutil
import sys
from pathlib import Path

TOP = Path(os.environ["SIMULATORS"])
RUNTIMES = {
    "iOS-9-3": {"old": "iPhone-6s"},
    "iOS-17-0": {},
    "iOS-17-10": {"newest": "iPhone-15", "pad": "iPad-Pro-13-inch", "small": "iPhone-8"},
    "iOS-17-2": {"earlier": "iPhone-16", "mini": "iPhone-13-mini"},
    "tvOS-17-2": {"tv": "Apple-TV-4K"},
    "watchOS-10-2": {"watch": "Apple-Watch-Ultra"},
}


def state_of(udid):
    return (TOP / udid / "state").read_text() if (TOP / udid / "state").exists() else "Shutdown"


def fail(status, text, code=405):
    print(
        f"An error was encountered processing the command (domain=CoreSimulator, code={code}):\n{text}", file=sys.stderr
    )
    sys.exit(status)


def exec_in_simulator(argv):
    env = {name.removeprefix("SIMCTL_CHILD_"): v for name, v in os.environ.items() if name.startswith("SIMCTL_CHILD_")}
    os.chdir("/")
    os.execve(argv[0], argv, {**env, "TEST_MARK": os.environ["TEST_MARK"], "PATH": os.defpath})


def listing():
    def entry(udid, model):
        kind = f"com.apple.CoreSimulator.SimDeviceType.{model}"
        return {
            "udid": udid,
            "name": "My Watch",
            "state": state_of(udid),
            "isAvailable": True,
            "deviceTypeIdentifier": kind,
        }

    prefix = "com.apple.CoreSimulator.SimRuntime."
    return {"devices": {prefix + name: [entry(*pair) for pair in each.items()] for name, each in RUNTIMES.items()}}


def main(verb, *words):
    if verb == "list":
        return print(json.dumps(listing()))
    while words[0].startswith("--"):
        words = words[1:]
    udid, *words = words
    if not any(udid in each for each in RUNTIMES.values()):
        fail(148, f"Invalid device: {udid}")
    own = TOP / udid
    own.mkdir(exist_ok=True)
    with open(TOP / "log", "a") as log:
        print(verb, udid, file=log)
    state = state_of(udid)
    if verb == "bootstatus":
        if state == "Booted":
            fail(149, "Unable to boot device in current state: Booted")
        return (own / "state").write_text("Booted")
    if state != "Booted":
        fail(149, f"Unable to {'shutdown device' if verb == 'shutdown' else 'lookup'} in current state: {state}")
    if verb == "shutdown":
        (own / "state").unlink()
    elif verb == "spawn":
        exec_in_simulator(words)
    elif verb == "install":
        id = plistlib.loads(Path(words[0], "Info.plist").read_bytes())["CFBundleIdentifier"]
        shutil.copytree(words[0], own / id, dirs_exist_ok=True)
    elif verb == "uninstall":
        shutil.rmtree(own / words[0], ignore_errors=True)
    elif verb == "terminate":
        fail(3, "found nothing to terminate", 3)
    elif not (own / words[0]).exists():
        fail(1, "FBSOpenApplicationServiceErrorDomain")
    else:
        print(f"{words[0]}: {os.getpid()}", flush=True)
        exec_in_simulator(
            ["/bin/sh", "-c", '"$@"; exit 0', "sh", own / words[0] / "app", *words[1:]]
        )  # the app's status is lost
    return None


main(*sys.argv[2:])
