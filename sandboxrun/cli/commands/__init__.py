"""The commands beside the run form, on typer."""
