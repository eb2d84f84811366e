"""Modules that run within another project's Python, from 3.8 on. They import each other, but nothing of covey's."""
