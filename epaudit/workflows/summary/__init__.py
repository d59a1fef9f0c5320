"""Turns what an audit has found into its record. Start at `record.py`."""
