"""A run as a value: what is run, on what, and what came of it. Nothing here starts a process."""
