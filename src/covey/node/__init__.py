"""covey.Node: messages between the members of a gang. It runs in their programs, not in covey."""
