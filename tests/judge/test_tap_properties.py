"""Properties of the TAP reader."""

from hypothesis import given, strategies as st
from support.judging import judged

from covey.model.ids import unescape

POINTS = {
    "pass": "ok {}",
    "fail": "not ok {}",
    "skip": "ok {} # SKIP why",
    "xfail": "not ok {} # TODO",
    "xpass": "ok {} # todo",
}
ASIDES = ["", "# not ok 9\n", "okay\n", "  ---\n  text: |\n    not ok\n    1..9\n    Bail out!\n  ...\n", "\n"]
names = st.text("ab #\\é-1:", min_size=1, max_size=6).map(lambda name: f"x{name}x")
points = st.lists(
    st.tuples(names, st.sampled_from([*POINTS]), st.sampled_from(ASIDES), st.booleans()),
    min_size=1,
    unique_by=lambda point: point[0],
)


def written(points, plan_first):
    blocks = []
    for number, (name, verdict, aside, is_subtest) in enumerate(points, 1):
        escaped = name.replace("\\", "\\\\").replace("#", "\\#")
        inner = "# Subtest: s\n    not ok 1 # TODO\n    1..1\n" if is_subtest else ""
        blocks.append(inner + POINTS[verdict].format(f"{number} - {escaped}") + "\n" + aside)
    blocks.insert(0 if plan_first else len(blocks), f"1..{len(points)}\n")
    return ["TAP version 14\n", *blocks]


@given(points, st.booleans(), st.sampled_from(["\n", "\r\n"]))
def test_tap_is_read_as_it_was_written(points, plan_first, line_end):
    judgement = judged("tap", "".join(written(points, plan_first)).replace("\n", line_end))
    assert [(unescape(case.name), case.verdict) for case in judgement.cases] == [point[:2] for point in points]
    assert judgement.verdict.red == any(point[1] in ("fail", "xpass") for point in points)


@given(points, st.booleans(), st.data())
def test_tap_that_has_lost_or_repeated_a_part_is_red(points, plan_first, data):
    blocks = written([(name, "pass", *rest) for name, _, *rest in points], plan_first)
    at = data.draw(st.integers(1, len(blocks) - 1))
    for damaged in (blocks[:at], blocks[:at] + blocks[at + 1 :], blocks[: at + 1] + blocks[at:]):
        assert judged("tap", "".join(damaged)).verdict.red


@given(
    st.lists(st.sampled_from(["ok", "not ", "1..", "1", "#", " ", "\n", "\r", "---", "SKIP", "\\", "\0"]) | st.text())
)
def test_any_text_has_a_verdict_and_none_is_green_without_a_plan(parts):
    assert judged("tap", "".join(parts)).verdict.red or "1.." in "".join(parts)
