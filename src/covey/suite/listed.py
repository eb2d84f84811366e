"""A file of ids and patterns that a rule applies to."""

import re
from collections.abc import Iterable

from msgspec import Struct

from covey.model.ids import PatternIndex, id_of_entry, is_pattern, split_id

# In a case's id, "#2" tells it from its namesake.
_COMMENT = re.compile(r"(?:^|\s)#(?![0-9]+(?:\s+#|$))\s*")


class Entry(Struct):
    id: str
    reason: str
    origin: str
    line: int

    def owners(self) -> set[str]:
        """Patterns of the tasks whose cases it could name. A case's name has no ] in it."""
        if "::" in self.id:
            return {self.id.partition("::")[0], split_id(self.id)[0]}
        if "*" not in self.id or self.id.endswith("]"):
            return set()
        return {(self.id[: self.id.rfind("]") + 1] or re.split("[*?]", self.id)[0]) + "*"}


class Listed:
    def __init__(self, lines: list[str], label: str) -> None:
        self.entries = []
        for number, line in enumerate(lines, 1):
            id, *comment = _COMMENT.split(line, 1)
            if id and not id.startswith("#"):
                self.entries.append(Entry(id.rstrip(), "".join(comment), f"{label}:{number}", number))
        self._patterns = [entry for entry in self.entries if is_pattern(entry.id)]
        self._by_id = PatternIndex([entry.id for entry in self._patterns])
        self._owners = [(number, owner) for number, entry in enumerate(self._patterns) for owner in entry.owners()]
        self._by_owner = PatternIndex([owner for _, owner in self._owners])
        self._exact: dict[str, list[Entry]] = {}
        for entry in self.entries:
            if not is_pattern(entry.id):
                self._exact.setdefault(split_id(id_of_entry(entry.id))[0], []).append(entry)

    def for_task(self, id: str) -> list[Entry]:
        """The entries that match the task itself, in the file's order."""
        exact = [entry for entry in self._exact.get(id, ()) if id_of_entry(entry.id) == id]
        return self._in_order(exact, self._by_id.matching(id))

    def for_cases(self, id: str) -> list[Entry]:
        """The other entries that may match cases of the task."""
        exact = [entry for entry in self._exact.get(id, ()) if id_of_entry(entry.id) != id]
        owning = {self._owners[found][0] for found in self._by_owner.matching(id)}
        return self._in_order(exact, owning.difference(self._by_id.matching(id)))

    def _in_order(self, exact: list[Entry], patterns: Iterable[int]) -> list[Entry]:
        return sorted([*exact, *(self._patterns[number] for number in patterns)], key=lambda entry: entry.line)
