"""Every call that differs between operating systems: files, memory and threads."""
