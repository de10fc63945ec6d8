"""Whether a run may start, and under which policy."""
