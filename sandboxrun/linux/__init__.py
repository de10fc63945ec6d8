"""Thin wrappers around what the Linux kernel offers, under the kernel's own names."""
