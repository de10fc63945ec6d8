"""The only way out of the sandbox: a proxy and a credential gateway."""
