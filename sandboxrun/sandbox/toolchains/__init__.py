"""The tools and package caches of the host, as the command sees them."""
