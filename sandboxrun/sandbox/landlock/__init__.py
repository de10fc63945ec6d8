"""A sandbox with no namespaces: Landlock guards files and signals, and seccomp guards what Landlock leaves open."""
