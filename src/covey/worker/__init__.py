"""A worker, which owns one host's slots and device daemons: within a local run's coordinator, or as an agent."""
