"""Answers what `covey pause`, `unpause`, `stop` and `status` ask."""

import itertools
import time
from collections.abc import Callable, Mapping

from msgspec import DecodeError, msgpack

from covey.dispatch import messages as m
from covey.dispatch.view import View
from covey.model.ids import id_matcher
from covey.model.status import Answer, Question, Status, TaskStatus
from covey.suite.plan import Plan


def answer(
    data: bytes,
    run: int,
    plan: Plan,
    view: View,
    since: Mapping[int, float],
    tell: Callable[[m.Fact], None],
) -> bytes:
    """`since` has the moment at which each running task started."""

    def refusal(mistake: str) -> bytes:
        return msgpack.encode(Answer(Status(run), mistake))

    try:
        question = msgpack.decode(data, type=Question)
    except DecodeError:
        return refusal(f"run {run} was started by another version of covey; use that one")
    tasks, positions, paused = view.unfinished(), None, view.paused
    if question.patterns:
        matches = id_matcher([*question.patterns, *(f"{pattern}/*" for pattern in question.patterns)])
        meant = set(plan.graph.with_members(position for position, id in view.unfinished() if matches(id)))
        if not meant:
            return refusal(f"-k {question.patterns[0]} matches no unfinished task of run {run}; see `covey status`")
        chosen = [task for task in tasks if task[0] in meant]
        tasks, positions = iter(chosen), [position for position, _ in chosen]

    now = time.monotonic()
    shown = [
        TaskStatus(id, *view.standing(at, at in since), now - since[at] if at in since else None, view.worker(at))
        for at, id in itertools.islice(tasks, question.most)
    ]
    status = Status(run, paused, shown, view.count if positions is None else len(positions))
    if question.action == "stop":
        tell(m.StopAsked(question.reason, question.at_once, positions))
    elif question.action == "unpause" and positions and paused:
        return refusal(f"all of run {run} is paused; unpause it without -k")
    elif question.action != "status":
        tell(m.PauseAsked(question.action == "pause", positions))
    return msgpack.encode(Answer(status))
