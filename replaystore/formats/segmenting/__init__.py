"""Splits a source's flat rows into episodes. Start at `episodes.py`, which calls the other modules in order."""
