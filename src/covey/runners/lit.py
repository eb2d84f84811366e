"""The adapter for lit. `guests/covey_lit.py` takes over lit's main loop in the project's own Python."""

import glob
import os
import re

from covey.model.found_test import FoundTest
from covey.model.text import to_text
from covey.runners.interface import Process, RunnerError, exact_regex
from covey.runners.resident import GUESTS, Message, ResidentRunner

_CONFIG = """import sys
sys.path.insert(0, {guests!r})
import covey_lit
sys.path.remove({guests!r})
covey_lit.install(config)
"""
"""The configuration of an empty suite. It is how the guest gets into lit, whatever script has started that."""


class LitRunner(ResidentRunner):
    """An adapter that has each slot load the suite's configuration once."""

    HAS_BUILD_TREE = True

    @classmethod
    def detect(cls, folder: str) -> str | None:
        patterns = ("build*/*/lit.site.cfg*", "lit.cfg*", "*/lit.cfg*", "test*/*/lit.cfg*")
        found = (path for pattern in patterns for path in sorted(glob.glob(pattern, root_dir=folder)))
        path = next((path for path in found if path.endswith((".cfg", ".py"))), None)
        return path and f"[tasks.lit]\ntests = {{ lit = '{os.path.dirname(path) or '.'}' }}\n"

    def _program(self) -> list[bytes]:
        """Returns `program`, or the llvm-lit of the build that the tests are in, or lit."""
        host = self.host
        folder = os.path.normpath(os.path.join(host.cwd, host.spec.paths[0]))
        while not host.spec.program and folder != os.path.dirname(folder):
            if host.exists(folder + b"/CMakeCache.txt") and host.exists(folder + b"/bin/llvm-lit"):
                return [folder + b"/bin/llvm-lit"]
            folder = os.path.dirname(folder)
        return host.spec.program or [b"lit"]

    def list_tests(self) -> list[FoundTest]:
        self.refuse_options(["--max-failures", "--max-time"], "use covey's --max-failures or --timeout")
        self.refuse_options(["-o", "--output", "--xunit-xml-output", "--resultdb-output"], "use covey's own reports")
        self.refuse_options(["--ignore-fail", "--time-trace-output"])
        self._command = [*self._program(), *self.host.spec.args, *self.host.spec.paths]
        return super().list_tests()

    def launch(self, env: dict[bytes, bytes], only: FoundTest | None) -> Process:
        spec = self.host.spec
        suite = self.host.folder() + b"/covey"
        os.makedirs(suite, exist_ok=True)
        prefix = re.search(rb"--config-prefix[= ](\w+)", b" ".join([*spec.args, env.get(b"LIT_OPTS", b"")]))
        config = b"%s/%s.cfg" % (suite, prefix[1] if prefix else b"lit")
        with open(config, "w", encoding="utf-8", opener=self.host.opener) as file:
            file.write(_CONFIG.format(guests=os.fsdecode(GUESTS)))
        return self.host.start([*self._program(), *spec.args, *spec.paths, suite], env=env)

    def check_loading(self, output: bytes) -> None:
        for path in re.findall(rb"input '(.*)' contained no tests", output):
            if path != self.host.folder() + b"/covey":
                raise RunnerError(f"lit found no tests in {to_text(path)}")

    def found_test(self, entry: Message) -> FoundTest:
        pattern = exact_regex(entry["name"])
        test = FoundTest(entry["name"], [*self._command, b"-v", b"--filter", pattern], data={"key": entry["key"]})
        test.batch = ""
        test.locks = entry["locks"]
        test.seconds = entry["seconds"]
        return test
