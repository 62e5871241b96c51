"""Stores at a URL: read through a cache on the local disk, and published with their root last."""
