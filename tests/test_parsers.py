"""Properties of the parsers that covey has of its own: placeholders, TAP, and the frames of TVM and of slots."""

import asyncio
import itertools
import json
import os
import socket
import struct
import subprocess

from hypothesis import given, settings, strategies as st
from msgspec import msgpack
from test_cases import judged
from test_placeholders import NASTY, filled

from covey.model.ids import entry_matcher, unescape
from covey.model.pattern_index import PatternIndex
from covey.model.script import shell_argv
from covey.runner.messages import Frames, Returned, frame
from covey.suite.place import Place
from covey.suite.template import Names
from covey.tvm import wire
from covey.tvm.tracker import Tracker

values = st.sampled_from(NASTY) | st.text("ab '\"\\$`(){}#;\n*=-/.", max_size=6)
cuts = st.lists(st.integers(0, 200), max_size=6)


def pieces(data, places):
    ends = sorted({*places, 0, len(data)})
    return [data[start:end] for start, end in itertools.pairwise(ends) if data[start:end]]


# Placeholders

READINGS = {"{v}": None, "{{v}}": "{v}", "${v}": "${v}", "{}": "{}", "{print $1}": "{print $1}", "{1}": "{1}"}
READINGS |= {text: text for text in ("a", " ", "é", "\n", "{ ", " }", "$ ", "\\")}


@given(st.lists(st.sampled_from([*READINGS])), values)
def test_a_template_is_the_sum_of_its_parts_and_no_value_is_read_again(parts, value):
    text = Names(["v"]).template("".join(parts), Place()).join(lambda _: [os.fsencode(value)])
    assert text == os.fsencode("".join(value if part == "{v}" else READINGS[part] for part in parts))


def _nested(inner):
    """Each script prints something that begins with < and ends with >, so that no substitution trims it."""
    forms = ['printf %s "$({})"', 'x=$({}); printf %s "$x"', "f() {{ {}; }}; f y", "({})", "case a in a) {};; esac"]
    forms += ['printf %s "${{unset:-$({})}}"', ": '\"#(' \"')\"; {}", "set -- y; {}", ": $((1 << 1)); {}"]
    return st.builds(lambda form, script: form.format(script.join("  ")), st.sampled_from(forms), inner)


LEAVES = ["printf '<%s>' {v}", "printf %s '<{v}>'", 'printf %s "<{v}>"', "printf %s \"<\"{v}'>'"]


@settings(max_examples=300)
@given(st.recursive(st.sampled_from(LEAVES), _nested, max_leaves=6), values)
def test_a_value_stays_text_at_any_depth_of_a_script(script, value):
    assert subprocess.check_output(shell_argv(filled(script, value)), cwd="/") == os.fsencode(f"<{value}>")


# TAP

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
        inner = "# Subtest: s\n    not ok 1 # TODO\n    1..1\n" * is_subtest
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


# Frames


@given(st.lists(st.builds(Returned, st.integers(0, 999), st.lists(st.text())), max_size=4), cuts)
def test_a_slots_messages_survive_any_cutting(messages, places):
    frames, stream = Frames(msgpack.Decoder(Returned)), b"".join(map(frame, messages))
    assert [message for piece in pieces(stream, places) for message in frames.feed(piece)] == messages


def answers(chunks):
    """What a tracker says to a connection that sends these and leaves. It must then have forgotten the connection."""

    async def talk():
        tracker, (ours, theirs) = Tracker(lambda _: None), socket.socketpair()
        with ours:
            line = wire.Wire(*await asyncio.open_connection(sock=theirs))
            line.address, attending = ("peer", 1), asyncio.create_task(tracker.attend(line))
            for chunk in (struct.pack("<i", wire.TRACKER_MAGIC), *chunks):
                ours.sendall(chunk)
                for _ in range(3):
                    await asyncio.sleep(0)
            ours.shutdown(socket.SHUT_WR)
            await attending
            line.writer.close()
            assert not any(tracker._market.summary().values())
            return ours.recv(1 << 20)[4:]

    data, found = asyncio.run(talk()), []
    while data:
        end = 4 + struct.unpack("<i", data[:4])[0]
        found.append(json.loads(data[4:end]))
        data = data[end:]
    return found


def framed(request):
    return struct.pack("<i", len(text := json.dumps(request).encode())) + text


requests = st.lists(
    st.sampled_from([[1], [7]]) | st.builds(lambda key: [3, "k", [1, key]], st.text(max_size=4)), max_size=6
)


@given(requests, cuts, st.integers(0, 3))
def test_the_tracker_answers_each_whole_request_however_it_is_cut(requests, places, lost):
    expected, offered, stream = [], [], b"".join(map(framed, requests))
    for request in requests[: len(requests) - bool(lost)]:
        offered += request[2][1:] if request[0] == 3 else []
        expected.append([*offered] if request == [7] else 0)
    assert answers(pieces(stream[: len(stream) - lost], places)) == expected


leaves = st.none() | st.booleans() | st.integers(-1, 8) | st.floats() | st.text("k", max_size=2)
anything = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"key": inner, "addr": inner})
)
nonsense = st.binary(max_size=12) | st.builds(
    lambda code, rest: framed([code, *rest]), st.integers(0, 8), st.lists(anything, max_size=3)
)


@settings(max_examples=200)
@given(st.lists(nonsense, max_size=3))
def test_nonsense_ends_no_more_than_its_own_connection(chunks):
    assert answers([framed([1]), *chunks])[0] == 0


@given(
    st.lists(st.lists(st.sampled_from([*"ab[]*?", "%2A"]), max_size=9).map("".join), min_size=17, max_size=25),
    st.data(),
)
def test_the_index_finds_the_patterns_that_trying_each_would(patterns, data):
    filler = data.draw(st.text("ab]", max_size=2))
    for id in [pattern.replace("*", filler).replace("?", "b").replace("%2A", "*") for pattern in patterns[:3]]:
        matching = [number for number, pattern in enumerate(patterns) if entry_matcher(pattern)(id)]
        assert matching and sorted(PatternIndex(patterns).matching(id)) == matching
