"""What carries tasks to workers."""
