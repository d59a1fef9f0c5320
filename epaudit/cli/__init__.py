"""Flags, printing and exit codes. Nothing outside this package prints or exits."""
