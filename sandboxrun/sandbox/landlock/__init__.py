"""A sandbox with no namespaces: Landlock for files and signals, and seccomp for what Landlock leaves open."""

DIFFERENCES = "the workspace and the home have other paths, and /tmp is closed in favour of $TMPDIR"
