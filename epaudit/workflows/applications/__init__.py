"""`epaudit run`: audits what a program has handed to its runtime. Start at `run.py`."""
