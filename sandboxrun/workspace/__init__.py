"""The command's private view of the repository, and what it changed there."""
