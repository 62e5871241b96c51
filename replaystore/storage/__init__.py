"""The only code that knows bytes, files and Zarr. docs/format.md specifies what it reads and writes."""
