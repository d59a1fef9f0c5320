"""Runs jobs on each kind of machine in a Ray cluster. Start at fleet.py."""
