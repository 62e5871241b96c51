"""Tools to inspect a dataset: health checks, the HTML report and the Rerun viewer."""
