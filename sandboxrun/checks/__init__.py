"""The policy's `checks` on what would land, and its `requires` on what is there before a run."""
