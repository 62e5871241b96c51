"""From a source's flat rows to episodes."""
