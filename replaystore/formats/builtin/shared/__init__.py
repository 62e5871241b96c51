"""Code that several formats use. Nothing here imports a format."""
