"""Turns an export folder into a workload: its prompts, its script of calls, and its loop."""
