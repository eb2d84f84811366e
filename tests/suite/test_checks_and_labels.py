"""A suite's `checks` and `labels`."""

import pytest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("checks.a = 3", "covey.toml:1: checks.a: expected a shell string or a list of words, not 3"),
        ("checks.a.timeout = 3", "covey.toml:1: checks.a: the check has no command"),
        ("defaults.labels = { os = [] }", "covey.toml:1: defaults.labels.os: no worker can match an empty list"),
        ("defaults.labels = 'os='", "covey.toml:1: defaults.labels: os=: write NAME=VALUE"),
    ],
)
def test_a_mistake_in_a_check_or_a_label_is_refused(project, text, message):
    assert project.suite(f'{text}\ntasks.t.run = "true"').refusal("run").startswith(message)
