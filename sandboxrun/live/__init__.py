"""Runs that have not ended: copying their changes out, showing them the user's edits, and salvage after a kill."""
