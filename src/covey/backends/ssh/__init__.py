"""Reaches hosts through the ssh program, and sends covey along."""
