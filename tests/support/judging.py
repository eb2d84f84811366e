"""Judges output without a process."""

import io

from covey.judge.evidence import Ending, Evidence
from covey.judge.verdict import judge
from covey.model.task import CaseSource, JudgeSpec


def judged(format, output, status=0, signal=None):
    evidence = Evidence(io.BytesIO(output if isinstance(output, bytes) else output.encode()), lambda _: None, str)
    ending = Ending(None if signal else status, signal, shell=False)
    return judge("t", JudgeSpec(results=CaseSource(format)), ending, evidence)
