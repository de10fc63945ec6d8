"""Judging files by what they say."""
