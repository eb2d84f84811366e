"""The table that `covey check` prints."""

import pytest

from covey.model.worker import Inspection
from covey.reports.hosts import host_lines
from covey.reports.text import Palette

GIB = 1 << 30


@pytest.fixture
def lines():
    spaces = {"a": 100 * GIB, "b": 2 * GIB, "c": 104 * GIB, "d": 0}
    workers = [Inspection(name, covey="1", slots=1, scratch_free=free) for name, free in spaces.items()]
    return [" ".join(line.split()) for line in host_lines(None, workers, Palette(False))]


def test_hosts_share_a_column_only_if_their_free_space_is_nearly_equal(lines):
    assert lines[0] == "a, c b d"
    assert "scratch free 100 GiB to 104 GiB 2 GiB 0 bytes" in lines


def test_a_host_without_free_space_is_named_and_not_counted_as_ready(lines):
    assert lines[-2:] == ["d has no room for scratch folders (0 bytes free)", "3 of 4 workers ready, with 3 slots"]
