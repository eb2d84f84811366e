"""Dask as a transport, and a cluster of covey's own making that admits only holders of its join file."""
