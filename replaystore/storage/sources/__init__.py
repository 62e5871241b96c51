"""Where a store's bytes come from: a folder, a zip or a URL."""
