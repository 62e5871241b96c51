"""docs/format.md as code. Nothing here reads or writes a file."""
