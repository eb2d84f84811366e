"""What each member of a gang is told: its task, its placeholders and its variables."""

import ipaddress
import os
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from covey.model.command import fill_late, late_mark
from covey.model.errors import RunError
from covey.model.gang import GANG_PREFIX, Gang, NetworkInterface
from covey.model.task import JudgeSpec
from covey.model.text import join_truncated, to_bytes
from covey.model.worker import Worker
from covey.protocol import slot as orders
from covey.scheduler.messages import MemberPlacement, StartAttempt

_VARIABLES = ("rank", "size", "role", "role_rank", "restart")
_OF_ONE_MEMBER = tuple(GANG_PREFIX + name for name in ("rank", "role", "role_rank", "local_rank", "host_rank"))
HELPER_SECONDS = 0.5
"""How long a helper runs at least, so that one that cannot start is seen although the others end at once."""


class Membership:
    def __init__(self, step: StartAttempt, gang: Gang, workers: list[Worker], interface: str) -> None:
        """Raises RunError if a member has no address."""
        self._step = step
        self._gang = gang
        self.workers = workers
        self._wanted = interface
        self.seats: list[MemberPlacement] = list(step.seats)
        self.ranks = gang.ranks(len(workers))
        self.lead = next(rank for rank, (role, _) in enumerate(self.ranks) if role not in gang.helpers)
        self._check_of_others = _check_of_others(step.task.judging)
        self._secret = os.urandom(32).hex()
        self.id = os.urandom(8).hex()
        self._survey()
        self.host = self._interfaces[workers[0].name].address

    def reseat(self, rank: int, seat: MemberPlacement, worker: Worker) -> None:
        self.seats[rank] = seat
        self.workers[rank] = worker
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

    def order(self, rank: int, ports: list[int], restart: int, base: orders.StartTask) -> orders.StartTask:
        task = self._step.task
        gang = self._gang
        seat = self.seats[rank]
        (role, role_rank) = self.ranks[rank]
        interface = self._interfaces[self.workers[rank].name]
        local = self._neighbours[self._places[rank]]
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
        values = {GANG_PREFIX + name: to_bytes(str(value)) for name, value in fields.items()}
        env = {f"COVEY_{name.upper()}".encode(): values[GANG_PREFIX + name] for name in _VARIABLES}
        roles = ",".join(f"{name}={count}" for name, count in sizes.items())
        env[b"COVEY_GANG"] = to_bytes(f"{self.host}:{ports[1]} {interface.address} {roles} {self._secret}")
        check = replace(task.judging, xfail="") if rank == self.lead else self._check_of_others
        command = replace(task.command, env=task.command.env | env)
        own = replace(task, command=command, judging=check, gang=None, is_member=True)
        fallback = {
            name: fill_late(text, {**values, "cpus": b"%d" % seat.cpus}) for name, text in gang.fallback_env.items()
        }
        gpus = [gpu for other in local for gpu in self.seats[other].gpus] if gang.shares_gpus else seat.gpus
        named = {name: values[name] for name in task.command.late if name in values}
        order = replace(base, task=own, cpus=seat.cpus, gpus=gpus, values=named, fallback_env=fallback)
        if role in gang.helpers:
            order.min_seconds = HELPER_SECONDS
        return order


def _check_of_others(check: JudgeSpec) -> JudgeSpec:
    """Returns how the members other than the lead are judged: by all that is theirs alone."""
    results = check.results and replace(check.results, optional=True)
    if results and results.file and not _names_any(results.file + results.glob, ("scratch", "out", *_OF_ONE_MEMBER)):
        results = None
    has_own_output = any(_names_any(entry.path, _OF_ONE_MEMBER) for entry in check.expect)
    return replace(check, results=results, expect=check.expect if has_own_output else [], xfail="", metrics={})


def _names_any(path: bytes, placeholders: tuple[str, ...]) -> bool:
    return any(late_mark(name) in path for name in placeholders)


_LOOPBACK = NetworkInterface("lo" if sys.platform == "linux" else "lo0", "127.0.0.1", "127.0.0.0/8")


def interface_of(
    worker: Worker, all_workers: Sequence[Worker], wanted: str, may_move: bool = False
) -> NetworkInterface:
    """`wanted` is an interface's name, an address or a network. A gang that `may_move` can come to span hosts."""
    if wanted:
        if found := next((each for each in worker.interfaces if _is_meant(each, wanted)), None):
            return found
        there = join_truncated([f"{each.name} ({each.address})" for each in worker.interfaces])
        raise RunError(f"--interface {wanted}: {worker.name} has only {there}")
    others = [other for other in all_workers if other.host != worker.host]
    theirs = {each.address for other in others for each in other.interfaces}
    # An address that another host has too, such as Docker's bridge, would lead that host to itself.
    own = [each for each in worker.interfaces if not each.address.startswith("127.") and each.address not in theirs]
    if not others and not (may_move and own):
        return next((each for each in worker.interfaces if each.address == _LOOPBACK.address), _LOOPBACK)
    if not own:
        raise RunError(f"{worker.name} has no address that other hosts can reach; see --interface")

    def promise(interface: NetworkInterface) -> tuple[bool, int]:
        neighbours = sum(any(each.network == interface.network for each in other.interfaces) for other in others)
        return interface.address == worker.reached_at, neighbours

    return max(own, key=promise)


def _is_meant(interface: NetworkInterface, wanted: str) -> bool:
    try:
        return ipaddress.ip_address(interface.address) in ipaddress.ip_network(wanted, strict=False)
    except ValueError:
        return interface.name == wanted
