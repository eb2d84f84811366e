"""The coordinator's handling of gangs: tasks whose members run together."""
