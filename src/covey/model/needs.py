"""The needs of a task, in groups that many tasks may share, so that N tasks that need the same N cost N."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar, overload

LARGE = 16
"""A group of this many positions or more is one object for all the tasks that need it."""

Group = Sequence[int]
T = TypeVar("T")


class Needs(Sequence[int]):
    """The positions of several groups, one group after another."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups

    def __len__(self) -> int:
        return sum(map(len, self.groups))

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self.groups)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[int]: ...
    def __getitem__(self, index: int | slice) -> int | Sequence[int]:
        return list(iter(self))[index]


def groups_of(needs: Sequence[int]) -> Sequence[Group]:
    if type(needs) is Needs:
        return needs.groups
    return (needs,) if needs else ()


class PerGroup(Generic[T]):
    """A function of a group, which is worked out only once for a large one."""

    def __init__(self, work_out: Callable[[Group], T]) -> None:
        self._work_out = work_out
        self._known: dict[int, tuple[Group, T]] = {}
        """Each group is held, so that no other object gets its id."""

    def __call__(self, group: Group) -> T:
        if len(group) < LARGE:
            return self._work_out(group)
        if id(group) not in self._known:
            self._known[id(group)] = group, self._work_out(group)
        return self._known[id(group)][1]
