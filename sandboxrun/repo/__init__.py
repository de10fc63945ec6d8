"""The user's repository on the host: where it is, where its state is kept, and what git reports about it."""
