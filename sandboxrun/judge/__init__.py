"""Pure decisions on paths and commands. Nothing here uses a file, a clock, the environment or a process."""
