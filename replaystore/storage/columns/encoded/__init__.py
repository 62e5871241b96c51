"""Fields whose rows are files: an array of the files end to end, and an index array that points into it."""
