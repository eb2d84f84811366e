"""Asks for devices as tasks wait for them, and lets one go that another process waits for."""

from covey.dispatch import messages as m
from covey.dispatch.board import Board
from covey.dispatch.fleet import Fleet
from covey.dispatch.pool import Berth, Pool

_ON_THEIR_WAY = ("coming", "ready")


def lend(fleet: Fleet, board: Board) -> list[m.Lend]:
    orders = []
    for pool, berth in fleet.berths:
        if berth.standing == "wanted" and not berth.is_in_use:
            berth.standing = "idle"
            orders.append(m.Lend(pool.worker.first_slot, berth.name, False))
    if board.paused or board.suspended or board.stop_reason:
        return orders
    waiting = {want: len(queue) for want, queue in board.queues.items() if want.demand.device}
    for want, tasks in waiting.items():
        berths = [(pool, berth) for pool, berth in fleet.berths if berth.key == want.demand.device and pool.suits(want)]
        tasks -= sum(berth.standing in _ON_THEIR_WAY and not berth.is_in_use for _, berth in berths)
        for pool, berth in berths:
            if tasks > 0 and berth.standing == "idle" and _may_ask(fleet, pool, berth):
                berth.standing, tasks = "coming", tasks - 1
                orders.append(m.Lend(pool.worker.first_slot, berth.name, True))
    return orders


def _may_ask(fleet: Fleet, pool: Pool, berth: Berth) -> bool:
    """Not for more than the worker has slots. Several workers may reach one device, and no lock spans hosts."""
    if (
        berth.is_in_use
        or sum(b.standing in _ON_THEIR_WAY for b in pool.berths if b.key == berth.key) >= pool.capacity.cpus
    ):
        return False
    twins = (other for home, other in fleet.berths if other.identity == berth.identity and home is not pool)
    return pool.is_open and all(twin.standing in ("idle", "out") and not twin.is_in_use for twin in twins)
