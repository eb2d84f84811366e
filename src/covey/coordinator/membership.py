"""What each member of a gang is told: its task, its placeholders and its variables."""

import os

from msgspec.structs import replace

from covey.coordinator.rendezvous import interface_of
from covey.dispatch.messages import Seat, Start
from covey.model.command import filled, late_mark
from covey.model.gang import GANG, Gang
from covey.model.ids import to_bytes
from covey.model.task import Check
from covey.model.worker import Worker
from covey.runner import messages as orders

_VARIABLES = ("rank", "size", "role", "role_rank", "restart")
_OF_ONE_MEMBER = tuple(GANG + name for name in ("rank", "role", "role_rank", "local_rank", "host_rank"))
HELPER_SECONDS = 0.5
"""How long a helper runs at least, so that one that cannot start is seen although the others end at once."""


class Membership:
    def __init__(self, step: Start, gang: Gang, workers: list[Worker], interface: str) -> None:
        """Raises RunError if a member has no address."""
        self._step, self._gang, self.workers, self._wanted = step, gang, workers, interface
        self.seats: list[Seat] = list(step.seats)
        self.ranks = gang.ranks(len(workers))
        self.lead = next(rank for rank, (role, _) in enumerate(self.ranks) if role not in gang.helpers)
        self._check_of_others = _check_of_others(step.task.check)
        self._secret, self.id = os.urandom(32).hex(), os.urandom(8).hex()
        self._survey()
        self.host = self._interfaces[workers[0].name].address

    def reseat(self, rank: int, seat: Seat, worker: Worker) -> None:
        self.seats[rank], self.workers[rank] = seat, worker
        self._survey()

    def _survey(self) -> None:
        distinct = list({worker.name: worker for worker in self.workers}.values())
        may_move = self._gang.recovers_members and distinct[0].is_remote
        self._interfaces = {each.name: interface_of(each, distinct, self._wanted, may_move) for each in distinct}
        # A GPU's number holds only within its worker.
        self._places = [worker.name if self._step.task.demand.gpus else worker.host for worker in self.workers]
        self._neighbours: dict[str, list[int]] = {}
        for rank, place in enumerate(self._places):
            self._neighbours.setdefault(place, []).append(rank)

    def order(self, rank: int, ports: list[int], restart: int, base: orders.Start) -> orders.Start:
        task, gang, seat, (role, role_rank) = self._step.task, self._gang, self.seats[rank], self.ranks[rank]
        interface, local = self._interfaces[self.workers[rank].name], self._neighbours[self._places[rank]]
        sizes = {name: count or len(self.ranks) for name, count in gang.roles.items()}
        fields = {
            "rank": rank,
            "size": len(self.ranks),
            "role": role,
            "role_rank": role_rank,
            "role_size": sizes[role],
            "local_rank": local.index(rank),
            "local_size": len(local),
            "hosts": len(self._neighbours),
            "host_rank": [*self._neighbours].index(self._places[rank]),
            "host": self.host,
            "port": ports[0],
            "address": interface.address,
            "interface": interface.name,
            "id": self.id,
            "restart": restart,
            "restarts": gang.restarts or 0,
            **{f"sizes.{name}": count for name, count in sizes.items()},
        }
        values = {GANG + name: to_bytes(str(value)) for name, value in fields.items()}
        env = {f"COVEY_{name.upper()}".encode(): values[GANG + name] for name in _VARIABLES}
        roles = ",".join(f"{name}={count}" for name, count in sizes.items())
        env[b"COVEY_GANG"] = to_bytes(f"{self.host}:{ports[1]} {interface.address} {roles} {self._secret}")
        check = replace(task.check, xfail="") if rank == self.lead else self._check_of_others
        command = replace(task.command, env=task.command.env | env)
        own = replace(task, command=command, check=check, gang=None, is_member=True)
        fallback = {
            name: filled(text, {**values, "cpus": b"%d" % seat.cpus}) for name, text in gang.fallback_env.items()
        }
        gpus = [gpu for other in local for gpu in self.seats[other].gpus] if gang.shares_gpus else seat.gpus
        named = {name: values[name] for name in task.command.late if name in values}
        order = replace(base, task=own, cpus=seat.cpus, gpus=gpus, values=named, fallback_env=fallback)
        if role in gang.helpers:
            order.min_seconds = HELPER_SECONDS
        return order


def _check_of_others(check: Check) -> Check:
    """Returns how the members other than the lead are judged: by all that is theirs alone."""
    results = check.results and replace(check.results, optional=True)
    if results and results.file and not _names_any(results.file + results.glob, ("scratch", "out", *_OF_ONE_MEMBER)):
        results = None
    has_own_output = any(_names_any(entry.path, _OF_ONE_MEMBER) for entry in check.expect)
    return replace(check, results=results, expect=check.expect if has_own_output else [], xfail="", metrics={})


def _names_any(path: bytes, placeholders: tuple[str, ...]) -> bool:
    return any(late_mark(name) in path for name in placeholders)
