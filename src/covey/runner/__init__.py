"""One host: starts a task, captures its output, stops it and leaves nothing behind."""
