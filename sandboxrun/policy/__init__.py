"""Policy files: their keys and patterns, and how a stack of layers becomes one typed policy."""
