"""Bringing a change set before the judge: its paths, its content, its commits and the policy's checks."""
