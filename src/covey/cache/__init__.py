"""What a task's result depends on."""
