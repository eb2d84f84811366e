"""The commits that a bisection searches, with their ancestry."""

from collections.abc import Mapping, Sequence


class CommitGraph:
    """The commits from a bad one back to the ends of the search. Each has a higher index than its parents.

    An end is a commit without parents here. It may be probed, but is never to blame. Index 0 is the end that first
    parents lead to, and the last index is the bad commit.
    """

    def __init__(self, bad: str, parents: Mapping[str, Sequence[str]]) -> None:
        self.commits: list[str] = []
        self.parents: list[list[int]] = []
        self.first_merged: list[int] = []
        """For each commit, the lowest index of the commits that it merges in; its own index if it merges none."""
        self.indexes: dict[str, int] = {}
        stack = [(bad, 0, 0)]  # each with the number of its parents that are done, and its `first_merged`
        while stack:
            commit, done, first_merged = stack.pop()
            own = parents.get(commit, ())
            if done <= 1:
                first_merged = len(self.commits)
            if done < len(own):
                stack.append((commit, done + 1, first_merged))
                if own[done] not in self.indexes:
                    stack.append((own[done], 0, 0))
            else:
                self.indexes[commit] = len(self.commits)
                self.commits.append(commit)
                self.parents.append([self.indexes[parent] for parent in own])
                self.first_merged.append(first_merged)
        self.bad = len(self.commits) - 1
        self.children: list[list[int]] = [[] for _ in self.commits]
        for index, own_parents in enumerate(self.parents):
            for parent in own_parents:
                self.children[parent].append(index)
        self._ancestors: dict[int, bytearray] = {}

    def ancestors(self, index: int) -> bytearray:
        """Returns 1 at the index of the commit and of each of its ancestors, and 0 elsewhere."""
        if index not in self._ancestors:
            marks = self._ancestors[index] = bytearray(index + 1)
            marks[index] = 1
            for commit in range(index, 0, -1):
                if marks[commit]:
                    for parent in self.parents[commit]:
                        marks[parent] = 1
        return self._ancestors[index]
