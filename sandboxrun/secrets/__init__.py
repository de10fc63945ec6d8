"""Which files and values are secret, how a secret may be encoded, the scan for secrets, and redaction."""
