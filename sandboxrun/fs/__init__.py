"""File access that never follows a link, durable writes, and locks."""
