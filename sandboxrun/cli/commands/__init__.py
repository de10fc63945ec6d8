"""Every command but the run form. typer reads their arguments, and prints their docstrings as the help."""
