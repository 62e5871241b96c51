"""From item numbers to one batch."""
