"""All that a release has promised is still there."""

import re

import pytest
from support import REPOSITORY, require_modules

RELEASES = sorted((REPOSITORY / "tests/releases").glob("*.txt"))


@pytest.fixture(scope="module")
def present():
    require_modules("litestar", "distributed")
    from support.surface import surface

    return set(surface())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_no_name_flag_field_route_or_stored_form_is_gone(present, release):
    assert sorted(set(release.read_text().splitlines()) - present) == []


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_what_has_been_added_to_a_stored_form_or_a_call_is_optional(present, release):
    promised = set(release.read_text().splitlines())
    known_owners = {owner_of(line) for line in promised}
    added = {line for line in present - promised if owner_of(line) and owner_of(line) in known_owners}
    assert sorted(line for line in added if f"{line} is optional" not in present) == []


def owner_of(line):
    """Returns the struct or function whose field or parameter the line names, if it names one."""
    found = re.fullmatch(r"(stored .*)(?:\.\w+|\[\d+:\w+\])|(python .*)\(\w+\)", line)
    return found and (found[1] or found[2])
