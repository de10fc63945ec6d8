"""Git inside a run: the history that the command sees, the commits that it makes, and the user's uncommitted work."""
