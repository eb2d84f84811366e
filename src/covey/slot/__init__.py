"""The slot process, which runs and judges one task at a time, and the fork server that starts slots."""
