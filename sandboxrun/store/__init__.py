"""What outlasts a run: its kept files, its report, bundles, and the ledger."""
