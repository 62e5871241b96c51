"""Rows that are stored as files: video clips, pictures and texts. Nothing here touches a store."""
