"""Spools: the files beside a store in which takes wait until they are committed. docs/format.md gives the layout."""
