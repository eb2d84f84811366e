"""Dask as a carrier, and a safe cluster of covey's own making."""
