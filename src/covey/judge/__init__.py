"""From what a task did to its verdict. Nothing here starts a process or opens a file by itself."""
