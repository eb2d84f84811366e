"""Finds the commit that has broken a task: the search, the worktrees, and what a probe's run says."""
