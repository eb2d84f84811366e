"""The one loop that joins dispatcher, backend, store and listeners."""
