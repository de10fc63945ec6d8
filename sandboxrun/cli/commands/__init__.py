"""Every command but the run form. Each is a function, whose signature gives its arguments and docstring its help."""
