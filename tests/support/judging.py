"""Judges output without a process, and runs real test drivers as tasks."""

import io

from covey.judge.evidence import JudgeInput, ProcessExit
from covey.judge.verdict import judge
from covey.model.task import CaseRule, CaseSource, JudgeSpec


def judged(format, output, status=0, signal=None, *, known="", command=None):
    """Returns the judgement of a task with this output. The cases that match `known` are marked xfail."""
    data = output if isinstance(output, bytes) else output.encode()
    evidence = JudgeInput(io.BytesIO(data), open_file=lambda _: None, label=str, command=command)
    ending = ProcessExit(None if signal else status, signal, shell=False)
    rules = [CaseRule("a rule", names=[known], xfail="known")] if known else []
    return judge("t", JudgeSpec(results=CaseSource(format), case_rules=rules), ending, evidence)


def run_driver(project, run, format, file="", known="", fields=""):
    """Runs a task that reports cases. Those that match `known` are marked xfail."""
    results = f"format = '{format}'" + (f", file = '{file}'" if file else "")
    rule = f"rules = {{ when.case = '{known}', xfail = 'known' }}" if known else ""
    return project.task(f"run = '{run}'\nresults = {{ {results} }}\n{rule}\n{fields}")
