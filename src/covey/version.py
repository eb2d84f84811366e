"""The version of covey. It is apart from `__init__.py`, which may import any module."""

__version__ = "0.1.0"
