"""From a suite file, arguments or Python calls to a lazy stream of tasks."""
