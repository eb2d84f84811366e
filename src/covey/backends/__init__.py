"""The backends, which carry a coordinator's orders to its workers: directly, or over a transport to agents."""
