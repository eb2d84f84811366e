"""A worker's side of a cluster: the agent that runs one coordinator's tasks, and what the two say to each other."""
