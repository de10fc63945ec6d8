"""Three-way merges of the files that both a run and the user have changed."""
