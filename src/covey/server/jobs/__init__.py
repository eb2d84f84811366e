"""What the server does in processes of its own, so that no suite or report can stall it."""
