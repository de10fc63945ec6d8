"""One data file for each known agent, and their loader."""
