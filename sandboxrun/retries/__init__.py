"""Trying a refused run again, as the policy's `recovery` key says."""
