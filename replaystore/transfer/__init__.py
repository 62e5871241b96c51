"""Copying, uploading, verifying and rescuing whole stores."""
