"""The audit trail, and its sinks."""
