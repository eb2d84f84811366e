"""Says why no worker can take a task."""

from collections.abc import Mapping

from covey.dispatch.pool import Pool, Want
from covey.model.errors import listing
from covey.model.ids import to_text, unicode
from covey.model.units import count, size
from covey.model.worker import labels_text


def misfit(want: Want, pools: list[Pool], absent: Mapping[str, str]) -> str:
    """`absent` has what became of the workers that are out of the run."""
    others = "".join(f"; {name} {reason}" for name, reason in list(absent.items())[:2])
    if not pools:
        return ("no worker is left" if absent else "no worker has joined") + others
    return _of_those_present(want, pools) + others


def _of_those_present(want: Want, pools: list[Pool]) -> str:
    demand, workers = want.demand, [pool.worker for pool in pools]
    if not (labelled := [worker for worker in workers if worker.has(demand.labels)]):
        found = {name: sorted({v for w in workers for v in w.labels.get(name, ())}) for name, _ in demand.labels}
        known = "; ".join(f"{name} is {listing(values, 10) or 'not set'}" for name, values in found.items())
        return f"needs a worker with {labels_text(demand.labels)}, but there is none ({known})"
    if not (able := [worker for worker in labelled if want.tools.isdisjoint(worker.lacks)]):
        tools = sorted({unicode(to_text(tool)) for worker in labelled for tool in want.tools & worker.lacks})
        return f"needs {listing(tools)}, which is missing on {listing([worker.name for worker in labelled], 3)}"
    berths = [berth for pool in pools if pool.worker.has(demand.labels) for berth in pool.berths]
    if demand.device and all(berth.standing == "out" for berth in berths if berth.key == demand.device):
        causes = [*dict.fromkeys(f"{b.name}: {b.note}" for b in berths if b.key == demand.device)]
        cause = f"none works ({listing(causes, 3)})" if causes else "none is declared; add it under [devices]"
        return f"needs a device with the key {demand.device}, but {cause}"
    is_local = not workers[0].is_remote
    has = "but the run has" if is_local else "but no worker that could take it has more than"
    if demand.cpus > (most := max(worker.capacity.cpus for worker in able)):
        return f"needs {demand.cpus} cpus, {has} {most}; raise -j"
    if demand.memory > (most := max(worker.capacity.memory for worker in able)):
        return f"needs {size(demand.memory)} of memory, {has} {size(most)}; see --memory"
    if demand.gpus > (most := max(worker.capacity.gpus for worker in able)):
        return f"needs {count(demand.gpus, 'GPU')}, {has} {most}; --gpus declares them"
    return f"needs {count(demand.cpus, 'cpu')}, {size(demand.memory)} and {count(demand.gpus, 'GPU')} on one worker"
