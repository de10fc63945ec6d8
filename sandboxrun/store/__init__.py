"""What outlasts a run: its record, its kept files and the audit trail."""
