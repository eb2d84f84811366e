"""A file of ids and patterns that a rule applies to."""

import re

from msgspec import Struct

from covey.model.ids import id_matcher, is_pattern, split_id

# In a case's id, "#2" tells it from its namesake.
_COMMENT = re.compile(r"(?:^|\s)#(?![0-9]+(?:\s+#|$))\s*")


class Entry(Struct):
    id: str
    reason: str
    origin: str
    line: int

    def could_name_a_case_of(self, task_id: str) -> bool:
        if "::" in self.id:
            return bool(id_matcher([self.id.partition("::")[0]])(task_id)) or split_id(self.id)[0] == task_id
        return "*" in self.id and task_id.startswith(re.split("[*?]", self.id)[0])


class Listed:
    def __init__(self, lines: list[str], label: str) -> None:
        self.entries = []
        for number, line in enumerate(lines, 1):
            id, *comment = _COMMENT.split(line, 1)
            if id and not id.startswith("#"):
                self.entries.append(Entry(id.rstrip(), "".join(comment), f"{label}:{number}", number))
        self._patterns = [(e, id_matcher([e.id])) for e in self.entries if is_pattern(e.id)]
        self._exact: dict[str, list[Entry]] = {}
        for entry in self.entries:
            if not is_pattern(entry.id):
                self._exact.setdefault(split_id(entry.id)[0], []).append(entry)

    def for_task(self, id: str) -> Entry | None:
        """The last entry that matches the task itself."""
        found = [entry for entry in self._exact.get(id, ()) if entry.id == id]
        found += [entry for entry, matches in self._patterns if matches(id)]
        return max(found, key=lambda entry: entry.line, default=None)

    def for_cases(self, id: str) -> list[Entry]:
        """The entries that may match cases of the task."""
        found = [entry for entry in self._exact.get(id, ()) if entry.id != id]
        found += [entry for entry, matches in self._patterns if not matches(id) and entry.could_name_a_case_of(id)]
        return sorted(found, key=lambda entry: entry.line)
