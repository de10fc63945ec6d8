"""The confined command: the one launcher, its back ends, and what the command finds inside."""
