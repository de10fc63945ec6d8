"""Landing changes in the repository, all or nothing, and taking them back."""
