"""Carrying a run to another machine."""
