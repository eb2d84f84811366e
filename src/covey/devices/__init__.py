"""Devices and services: leases, drivers, and the steward processes that hold them."""
