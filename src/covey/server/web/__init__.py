"""The server's HTTP side: its API and its pages."""
