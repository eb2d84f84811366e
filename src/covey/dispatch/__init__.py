"""Decides what runs where and when. Events in, instructions out; no I/O and no clock."""
