"""Run a command on a private view of a repository, and land its changes only if the policy allows them."""
