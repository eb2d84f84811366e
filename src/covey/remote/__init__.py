"""A server as its clients see it: what is said over HTTP, what is uploaded, and the client itself."""
