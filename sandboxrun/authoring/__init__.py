"""Helping people to write a policy: `init`, `check`, `explain`, `learn` and `schema`."""
