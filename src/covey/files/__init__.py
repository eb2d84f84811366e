"""Tasks' files: their digests, the blob store, cache keys, and copies for other places."""
