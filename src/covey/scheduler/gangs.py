"""Places all members of a gang or none, so that gangs cannot deadlock."""

from collections.abc import Callable, Iterable

from covey.model.gang import EVERY_WORKER
from covey.model.text import count, size
from covey.model.worker import SHARED_DISK
from covey.scheduler.resources import Allocation, Requirements, WorkerResources

Workers = list[WorkerResources]


def allocate(requirements: Requirements, workers: Workers) -> tuple[list[Allocation], Workers]:
    """Returns an allocation for each member. If there is none, it returns the workers on which it has reserved."""
    chosen = _place(requirements, workers, lambda each: each.members_now(requirements) if each.is_open else 0)
    if chosen:
        return [each.allocate(requirements) for each in chosen], []
    chosen = _place_at_best(requirements, workers)
    if not chosen:
        return [], []
    first = chosen[0]
    is_oversubscribed = chosen.count(first) > first.members_at_best(requirements)
    if is_oversubscribed and first.members_now(requirements, oversubscribed=True) >= len(chosen):
        return [first.allocate(requirements, cpus=0 if rank else first.cpus) for rank in range(len(chosen))], []
    for each in chosen:
        each.reserve(requirements)
    return [], list(dict.fromkeys(chosen))


def excluded_workers(requirements: Requirements, others: Workers, workers: Iterable[WorkerResources]) -> frozenset[str]:
    """Returns the workers that a lost member may not move to, given those on which the `others` are."""
    assert requirements.shape
    if requirements.shape.spread:
        hosts = {each.worker.host for each in others}
        return frozenset(each.worker.name for each in workers if each.worker.host in hosts)
    return frozenset(each.worker.name for each in others if requirements.shape.size == EVERY_WORKER)


def why_never(requirements: Requirements, workers: Workers) -> str:
    """Says why the workers could not take all members even with all free. It is empty if they could."""
    shape = requirements.shape
    assert shape
    if _place_at_best(requirements, workers):
        return ""
    suitable = [each for each in workers if each.suits(requirements)]
    if shape.spread:
        hosts = len({each.worker.host for each in suitable})
        return f"needs {count(shape.size, 'host')} to spread over, but the run has {hosts}"
    demand = requirements.demand
    needs = [count(demand.cpus, "cpu") if demand.cpus else "all cpus"]
    if demand.memory:
        needs.append(size(demand.memory))
    if demand.gpus:
        needs.append(count(demand.gpus, "GPU"))
    room = sum(each.members_at_best(requirements) for each in suitable)
    reason = f"needs room for {shape.size} members with {', '.join(needs)} each, but the run has room for {room}"
    if requirements.places - {SHARED_DISK}:
        reason += (
            f" on {' and '.join(sorted(requirements.places - {SHARED_DISK}))}, which has the {{work}} that it uses"
        )
    if demand.memory or demand.gpus or shape.oversubscribe:
        return reason
    return f"{reason}; raise -j, or add oversubscribe = true to `gang`"


def _place(requirements: Requirements, workers: Workers, capacity: Callable[[WorkerResources], int]) -> Workers:
    """Returns a worker for each member, using as few as will do, or none. `capacity` counts a worker's members."""
    shape = requirements.shape
    assert shape
    suitable = [each for each in workers if each.suits(requirements)]
    if shape.size == EVERY_WORKER and not shape.spread:
        return suitable if all(map(capacity, suitable)) else []
    suitable.sort(key=lambda each: (-each.members_now(requirements), -each.cpus, each.worker.first_slot))
    chosen: Workers = []
    hosts = set()
    for each in suitable:
        if not shape.spread:
            chosen += [each] * min(capacity(each), shape.size - len(chosen))
        elif capacity(each) and each.worker.host not in hosts:
            hosts.add(each.worker.host)
            chosen.append(each)
    wanted = shape.size or len({each.worker.host for each in suitable})
    return chosen[:wanted] if wanted <= len(chosen) else []


def _place_at_best(requirements: Requirements, workers: Workers) -> Workers:
    """Places the members as if all were free. If that is not enough and the gang allows it, they share one worker."""
    shape = requirements.shape
    assert shape
    chosen = _place(requirements, workers, lambda each: each.members_at_best(requirements))
    if chosen or shape.spread or not (shape.oversubscribe and shape.size):
        return chosen
    suitable = [each for each in workers if each.suits(requirements)]
    able = [each for each in suitable if each.members_at_best(requirements, oversubscribed=True) >= shape.size]
    return [max(able, key=lambda each: (each.capacity.cpus, -each.worker.first_slot))] * shape.size if able else []
