"""Git on both sides: questions to the repository, and a scratch .git for the command."""
