"""Files as named arrays that are read on demand. Every file is untrusted; nothing here knows what an episode is."""
