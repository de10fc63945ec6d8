"""Runs that are still going: copying their changes out, showing them the user's edits, and taking requests."""
