"""The scheduler decides what runs where and when. It runs in the coordinator, with no I/O and no clock."""
