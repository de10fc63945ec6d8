"""Building the sandbox around a command, and watching it until it is gone."""
