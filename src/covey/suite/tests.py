"""Makes tasks of the tests that another runner has listed."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from covey.model.errors import InputError
from covey.model.found_test import FoundTest, unpack_tests
from covey.model.ids import child_id, parse_task_id
from covey.model.task import ONE_CPU, WORK, ChildTask, Task
from covey.suite.definition import TaskDefinition


def tasks_of_tests(data: bytes, parent: Task, definition: TaskDefinition) -> list[ChildTask]:
    """Returns a child for each test of a listing. Raises InputError if tests wait for each other."""
    tests = unpack_tests(data)
    point = parse_task_id(parent.id)[1]
    indexes: dict[str, list[int]] = {}
    for index, test in enumerate(tests):
        indexes.setdefault(test.name, []).append(index)

    def named(names: Iterable[str]) -> list[int]:
        return [index for name in dict.fromkeys(names) for index in indexes.get(name, ())]

    seen = Counter[str]()
    children = []
    for test in tests:
        label = f"{test.scope}/{test.name}" if test.scope else test.name
        seen[label] += 1
        test.occurrence = seen[label]
        id = child_id(parent.id, label if test.occurrence == 1 else f"{label} #{test.occurrence}")
        child = ChildTask(_task(id, test, definition.template_for_test(id, test.name, point), parent))
        child.seconds = test.seconds
        if test.needs or test.after or test.cleanups:
            child.needs = named(test.needs)
            child.after = named(test.after)
            child.cleanups = named(test.cleanups)
        children.append(child)
    _refuse_circles(children)
    return children


def _task(id: str, test: FoundTest, template: Task, parent: Task) -> Task:
    own = replace(test, reproduce=[], after=[], needs=[], cleanups=[], seconds=None)
    task = replace(template, id=id, test=own, inputs=[])  # where files are shipped, it gets those of its parent
    if template.skip:
        return task
    task.command = replace(template.command, argv=test.reproduce or template.command.argv)
    if WORK in parent.command.work:
        task.command.work = parent.command.work
    if test.cpus is not None and task.demand.cpus and not 0 < test.cpus <= task.demand.cpus:
        task.demand = replace(task.demand, cpus=test.cpus)
    if test.outcome:
        task.demand = ONE_CPU
        task.retries = 0
    if test.outcome or not (task.runner and task.runner.batch):
        own.batch = None
    return task


def _refuse_circles(children: Sequence[ChildTask]) -> None:
    import graphlib

    graph = {index: [*child.needs, *child.after] for index, child in enumerate(children) if child.needs or child.after}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        circle = " -> ".join(children[index].task.id for index in error.args[1])
        raise InputError(f"tests wait for each other in a circle: {circle}") from None
