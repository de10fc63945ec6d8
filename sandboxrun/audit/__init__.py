"""The audit trail: writing it, reading and verifying it, and delivering its records to sinks."""
