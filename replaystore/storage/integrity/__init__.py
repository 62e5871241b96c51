"""Checking a store against its checksums, and reading what is left of a damaged one."""
