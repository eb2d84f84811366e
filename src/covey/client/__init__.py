"""The client of a covey server, and the uploads that both sides read."""
