"""Policy files: their schema, their patterns, and the rules compiled from them."""
