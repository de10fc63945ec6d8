"""The user's repository as it lies on the host: where it is, where its state is kept, and what git says of it."""
