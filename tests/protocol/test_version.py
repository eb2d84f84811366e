"""The version that a coordinator and an agent compare."""

import enum
import subprocess
import sys
from typing import Literal

import pytest
from msgspec import defstruct
from support import shims

from covey.protocol.fingerprint import fingerprint


def message(*fields, **options):
    inner = defstruct("Inner", fields, **options)
    return defstruct("Message", [("parts", dict[str, list[inner]] | None)])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (message(("a", int)), message(("a", int), ("b", int, 0))),
        (message(("a", int)), message(("b", int))),
        (message(("a", int)), message(("a", float))),
        (message(("a", bool, False)), message(("a", bool, True))),
        (message(("a", int), ("b", int)), message(("b", int), ("a", int))),
        (message(tag=1), message(tag=2)),
        (message(("a", int)), message(("a", int), array_like=True)),
        (message(("a", Literal["x"])), message(("a", Literal["x", "y"]))),
        (message(("a", enum.StrEnum("E", "x"))), message(("a", enum.StrEnum("E", "x y")))),
    ],
)
def test_any_change_deep_within_a_message_changes_the_fingerprint(before, after):
    assert fingerprint(before) != fingerprint(after)


def test_equal_messages_have_one_fingerprint():
    assert fingerprint(message(("a", int, 1))) == fingerprint(message(("a", int, 1)))


def test_a_worker_with_another_field_in_a_message_is_left_out(project, monkeypatch):
    agents_case_has_another_field = """
        import sys
        if "covey.worker.agent" in " ".join(sys.orig_argv):
            import covey.model.attempt
            class Case(covey.model.attempt.Case):
                colour: str = ""
            covey.model.attempt.Case = Case
    """
    shims.install(project, monkeypatch, agents_case_has_another_field)
    outcome = project.run("--ship", "--wait=0", "--", "true")
    assert outcome.status
    assert "is left out: it has covey" in outcome.out


def test_a_local_run_does_not_compute_it(project):
    code = "import sys, covey; covey.run(covey.Suite().task('t', run='true')); print(*sys.modules)"
    assert b"covey.protocol.fingerprint" not in subprocess.check_output([sys.executable, "-c", code])
