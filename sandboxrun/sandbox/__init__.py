"""The confined process: what it sees, how it starts, and how it ends."""
