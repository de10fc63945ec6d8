"""Questioning a policy, and deriving one."""
