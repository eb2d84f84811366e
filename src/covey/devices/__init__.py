"""The device daemon, with its drivers and services, and the handles and locks by which others reach it."""
