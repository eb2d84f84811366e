"""Reports of a run for people and programs. All of them read the same store."""
