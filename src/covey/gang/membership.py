"""What each member of a gang is told: its task, its placeholders, its variables and its address."""

import ipaddress
import os
import sys
from collections.abc import Sequence

from msgspec.structs import replace

from covey.model.command import fill_late, late_mark
from covey.model.errors import RunError
from covey.model.gang import GANG_PREFIX, NetworkInterface
from covey.model.task import JudgeSpec
from covey.model.text import join_truncated, to_bytes
from covey.model.worker import Worker
from covey.protocol.slot import StartTask
from covey.scheduler.messages import MemberPlacement, StartAttempt

_VARIABLES = ("rank", "size", "role", "role_rank", "restart")
_OF_ONE_MEMBER = tuple(GANG_PREFIX + name for name in ("rank", "role", "role_rank", "local_rank", "host_rank"))
_LOOPBACK = NetworkInterface("lo" if sys.platform == "linux" else "lo0", "127.0.0.1", "127.0.0.0/8")
_HELPER_SECONDS = 0.5
"""How long a helper runs at least, so that one that cannot start is seen although the others end at once."""


class GangMembership:
    """The places, roles and addresses of a gang's members, from which it makes each one's order."""

    def __init__(self, start: StartAttempt, order: StartTask, workers: list[Worker], interface: str) -> None:
        """Raises RunError if a member has no address."""
        assert start.task.gang
        self._order = order
        self._task = start.task
        self._gang = start.task.gang
        self._wanted_interface = interface
        self.workers = workers
        self.placements = list(start.members)
        self._ranks = self._gang.ranks(len(workers))
        self.lead = next(rank for rank in range(len(workers)) if not self.is_helper(rank))
        self._judging_of_others = _judging_of_others(start.task.judging)
        self._secret = os.urandom(32).hex()
        self.id = os.urandom(8).hex()
        self.ports: list[int] = []  # the program's and the Nodes', once they are reserved
        self._assign_addresses()
        self.host = self._interfaces[workers[0].name].address

    def role_of(self, rank: int) -> str:
        return self._ranks[rank][0]

    def is_helper(self, rank: int) -> bool:
        return self.role_of(rank) in self._gang.helpers

    def move(self, rank: int, placement: MemberPlacement, worker: Worker) -> None:
        self.placements[rank] = placement
        self.workers[rank] = worker
        self._assign_addresses()

    def order(self, rank: int, restart: int) -> StartTask:
        """Returns the order that starts one member as a plain task."""
        task = self._task
        placement = self.placements[rank]
        interface = self._interfaces[self.workers[rank].name]
        neighbours = self._ranks_by_host[self._hosts[rank]]
        role, role_rank = self._ranks[rank]
        sizes = {name: count or len(self._ranks) for name, count in self._gang.roles.items()}
        fields = {
            "rank": rank,
            "size": len(self._ranks),
            "role": role,
            "role_rank": role_rank,
            "role_size": sizes[role],
            "local_rank": neighbours.index(rank),
            "local_size": len(neighbours),
            "hosts": len(self._ranks_by_host),
            "host_rank": list(self._ranks_by_host).index(self._hosts[rank]),
            "host": self.host,
            "port": self.ports[0],
            "address": interface.address,
            "interface": interface.name,
            "id": self.id,
            "restart": restart,
            "restarts": self._gang.restarts or 0,
            **{f"sizes.{name}": count for name, count in sizes.items()},
        }
        values = {GANG_PREFIX + name: to_bytes(str(value)) for name, value in fields.items()}
        env = {f"COVEY_{name.upper()}".encode(): values[GANG_PREFIX + name] for name in _VARIABLES}
        roles = ",".join(f"{name}={count}" for name, count in sizes.items())
        env[b"COVEY_GANG"] = to_bytes(f"{self.host}:{self.ports[1]} {interface.address} {roles} {self._secret}")
        judging = replace(task.judging, xfail="") if rank == self.lead else self._judging_of_others
        command = replace(task.command, env={**task.command.env, **env})
        preset_values = {**values, "cpus": b"%d" % placement.cpus}
        sharers = neighbours if self._gang.shares_gpus else [rank]
        return replace(
            self._order,
            task=replace(task, command=command, judging=judging, gang=None, is_member=True),
            cpus=placement.cpus,
            gpus=[gpu for other in sharers for gpu in self.placements[other].gpus],
            gang_values={name: values[name] for name in task.command.late if name in values},
            fallback_env={name: fill_late(text, preset_values) for name, text in self._gang.fallback_env.items()},
            min_seconds=_HELPER_SECONDS if self.is_helper(rank) else 0.0,
        )

    def _assign_addresses(self) -> None:
        distinct = list({worker.name: worker for worker in self.workers}.values())
        may_move = self._gang.recovers_members and distinct[0].is_remote
        wanted = self._wanted_interface
        self._interfaces = {each.name: _interface_of(each, distinct, wanted, may_move) for each in distinct}
        # A GPU's number holds only within its worker.
        self._hosts = [worker.name if self._task.demand.gpus else worker.host for worker in self.workers]
        self._ranks_by_host: dict[str, list[int]] = {}
        for rank, host in enumerate(self._hosts):
            self._ranks_by_host.setdefault(host, []).append(rank)


def _judging_of_others(judging: JudgeSpec) -> JudgeSpec:
    """Returns how the members other than the lead are judged: only by results and expected files of their own."""
    results = judging.results and replace(judging.results, optional=True)
    if results and results.file and not _names_any(results.file + results.glob, ("scratch", "out", *_OF_ONE_MEMBER)):
        results = None
    has_own_output = any(_names_any(entry.path, _OF_ONE_MEMBER) for entry in judging.expect)
    return replace(judging, results=results, expect=judging.expect if has_own_output else [], xfail="", metrics={})


def _names_any(path: bytes, placeholders: tuple[str, ...]) -> bool:
    return any(late_mark(name) in path for name in placeholders)


def _interface_of(worker: Worker, all_workers: Sequence[Worker], wanted: str, may_move: bool) -> NetworkInterface:
    """Chooses the address at which a worker's members are reached, or raises RunError.

    `wanted` is an interface's name, an address or a network. A gang that `may_move` can come to span hosts.
    """
    if wanted:
        if found := next((each for each in worker.interfaces if _matches(each, wanted)), None):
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

    def preference(interface: NetworkInterface) -> tuple[bool, int]:
        neighbours = sum(any(each.network == interface.network for each in other.interfaces) for other in others)
        return interface.address == worker.reached_at, neighbours

    return max(own, key=preference)


def _matches(interface: NetworkInterface, wanted: str) -> bool:
    try:
        return ipaddress.ip_address(interface.address) in ipaddress.ip_network(wanted, strict=False)
    except ValueError:
        return interface.name == wanted
