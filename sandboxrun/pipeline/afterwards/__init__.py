"""What can be done with a kept run."""
