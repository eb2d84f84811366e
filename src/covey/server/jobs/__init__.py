"""The server's jobs: child processes that run, check or report on a suite, so that none can stall the server."""
