"""The messages that covey's processes send each other, with one file for each protocol."""
