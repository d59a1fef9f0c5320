"""Writes a model in which a target's faults are gone. Start at repairing.py."""
