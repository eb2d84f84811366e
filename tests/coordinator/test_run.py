"""What a run changes in the process that calls it."""

import gc

from covey.coordinator.run import rare_collections


def test_overlapping_runs_leave_the_collector_as_they_found_it():
    usual = gc.get_threshold()
    first = rare_collections()
    first.__enter__()
    with rare_collections():
        first.__exit__(None, None, None)
        assert gc.get_threshold()[0] > usual[0]
    assert gc.get_threshold() == usual
