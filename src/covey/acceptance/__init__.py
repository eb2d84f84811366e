"""Makes the output of a run the expected output."""
