"""Narrows the children that a task adds, which are known only while the run goes on, to those that are asked for."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from covey.model.ids import Matcher, id_matcher, root_id, spellings, without_repeat
from covey.model.request import Selection
from covey.model.task import ChildTask, Task

_COLONS = "%3A%3A"


class ChildSelection:
    """What -k, --failed and --shard ask of children. The three sets have the ids of the parents that each narrows."""

    def __init__(self, selection: Selection) -> None:
        self.searched: set[str] = set()
        self.retried: set[str] = set()
        self.sharded: set[str] = set()
        self.shares: Mapping[str, Sequence[int]] = {}  # see Shard.shares
        self.candidates: set[str] = set()  # the parents whose children -k may match, narrowed or not
        self.ids: set[str] = set()  # the children that --failed runs again
        self.unmatched: dict[str, None] = {}  # the patterns of -k that are for children, and have matched none yet
        self._patterns: list[str] = []
        self._selection = selection
        self._found: set[str] = set()

    def search(self, patterns: Sequence[str], parents: Iterable[str]) -> None:
        """Has -k's patterns for children narrow these parents."""
        self._patterns = list(patterns)
        self.unmatched = dict.fromkeys(patterns)
        self.candidates = set(parents)
        self.searched = self.candidates.copy()

    def keep_whole(self, parents: Collection[str]) -> None:
        for narrowed in (self.searched, self.retried, self.sharded):
            narrowed.difference_update(parents)

    def is_narrowed(self, id: str) -> bool:
        id = without_repeat(root_id(id))
        return id in self.searched or id in self.retried or id in self.sharded

    def gone(self, parents: Collection[str]) -> list[str]:
        """Returns the children to run again that these parents have not added."""
        return sorted(id for id in self.ids - self._found if root_id(id) in parents)

    def narrow(self, parent: Task, children: list[ChildTask]) -> list[ChildTask]:
        """Returns the selected children, with the siblings that they need."""
        id = without_repeat(parent.id)
        chosen = range(len(children))
        matched = [index for index in chosen if self._matches(children[index].task)] if self._patterns else []
        if not self.is_narrowed(id):
            return children
        indexes: Iterable[int] = chosen
        if root_id(id) in self.searched and not self._has_matched_ancestor(id):
            indexes = sorted({*matched, *(index for index in chosen if _may_hide_others(children[index].task))})
        if root_id(id) in self.retried:
            red = {index for index in chosen if self._is_retried(without_repeat(children[index].task.id))}
            if not (parent.runner and self.gone([id])):  # a test that has gone may be there under another name
                indexes = [index for index in indexes if index in red]
        if id in self.sharded:
            from covey.suite.shards import tests_in_shard

            indexes = tests_in_shard(id, children, indexes, self._selection, self.shares[id])
        return in_order(children, _with_needs(children, indexes))

    def _matches(self, task: Task) -> bool:
        id = without_repeat(task.id)
        texts = [*spellings(id), *([task.test.name] if task.test else [])]
        found = [pattern for pattern in self._patterns if any(map(_matcher(pattern), texts))]
        for pattern in found:
            self.unmatched.pop(pattern, None)
        if found:
            self._found.add(id)
        return bool(found)

    def _has_matched_ancestor(self, id: str) -> bool:
        return any(each in self._found for each in _ancestors(id))

    def _is_retried(self, id: str) -> bool:
        """Says whether a child was red, or is above or below one that was, such as a module that had no tests."""
        if found := self.ids.intersection(_ancestors(id)):
            self._found |= found
            return True
        return id in self._above_ids

    @cached_property
    def _above_ids(self) -> set[str]:
        return {parent for id in self.ids for parent in _ancestors(id)}


def _matcher(pattern: str) -> Matcher:
    """Returns a matcher for what a pattern names, and for all within that, such as the tests of a module."""
    return id_matcher([pattern, pattern + "::*", pattern + "/*"])


def _ancestors(id: str) -> list[str]:
    """Returns a child's id, and each beginning of it that may be the id of another child."""
    parts = id.partition(_COLONS)[0][len(root_id(id)) + 1 :].split("/")
    return [id, *(f"{root_id(id)}/{'/'.join(parts[:end])}" for end in range(1, len(parts) + 1))]


def _may_hide_others(task: Task) -> bool:
    """Says whether a child may add children, or stands for tests that could not be listed."""
    return "children" in task.command.late or bool(task.test and task.test.outcome and task.test.outcome.verdict.red)


def _chain_of(child: ChildTask) -> str:
    """Returns its group, if it relies on that group's earlier tests having run in its process."""
    test = child.task.test
    return test.group if test and test.is_group_whole and test.is_stateful else ""


def _with_needs(children: list[ChildTask], indexes: Iterable[int]) -> list[int]:
    found = list(indexes)
    chains = {_chain_of(children[index]) for index in found} - {""}
    if chains:
        found = sorted({*found, *(index for index, child in enumerate(children) if _chain_of(child) in chains)})
    seen = set(found)
    for index in found:
        fresh = {*children[index].needs, *children[index].cleanups} - seen
        seen |= fresh
        found += fresh
    return sorted(found)


def in_order(children: Sequence[ChildTask], indexes: Sequence[int]) -> list[ChildTask]:
    """Returns these children in this order, with their references to each other brought up to date."""
    new = {old: index for index, old in enumerate(indexes)}

    def moved(olds: list[int]) -> list[int]:
        return [new[old] for old in olds if old in new]

    return [
        replace(child, needs=moved(child.needs), after=moved(child.after), cleanups=moved(child.cleanups))
        if child.needs or child.after or child.cleanups
        else child
        for child in map(children.__getitem__, indexes)
    ]
