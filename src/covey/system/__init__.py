"""The operating system as every covey process uses it: processes, signals, sockets and files."""
