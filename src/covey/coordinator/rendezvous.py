"""Chooses the address at which each member of a gang is to be reached."""

import ipaddress
import sys
from collections.abc import Sequence

from covey.model.errors import RunError, listing
from covey.model.gang import Interface
from covey.model.worker import Worker

_LOOPBACK = Interface("lo" if sys.platform == "linux" else "lo0", "127.0.0.1", "127.0.0.0/8")


def interface_of(worker: Worker, all_workers: Sequence[Worker], wanted: str, may_move: bool = False) -> Interface:
    """`wanted` is an interface's name, an address or a network. A gang that `may_move` can come to span hosts."""
    if wanted:
        if found := next((each for each in worker.interfaces if _is_meant(each, wanted)), None):
            return found
        there = listing([f"{each.name} ({each.address})" for each in worker.interfaces])
        raise RunError(f"--interface {wanted}: {worker.name} has only {there}")
    others = [other for other in all_workers if other.host != worker.host]
    theirs = {each.address for other in others for each in other.interfaces}
    # An address that another host has too, such as Docker's bridge, would lead that host to itself.
    own = [each for each in worker.interfaces if not each.address.startswith("127.") and each.address not in theirs]
    if not others and not (may_move and own):
        return next((each for each in worker.interfaces if each.address == _LOOPBACK.address), _LOOPBACK)
    if not own:
        raise RunError(f"{worker.name} has no address that other hosts can reach; see --interface")

    def promise(interface: Interface) -> tuple[bool, int]:
        neighbours = sum(any(each.network == interface.network for each in other.interfaces) for other in others)
        return interface.address == worker.reached_at, neighbours

    return max(own, key=promise)


def _is_meant(interface: Interface, wanted: str) -> bool:
    try:
        return ipaddress.ip_address(interface.address) in ipaddress.ip_network(wanted, strict=False)
    except ValueError:
        return interface.name == wanted
