"""Looks into a generation: its single steps, and its cached path. Start at steps.py."""
