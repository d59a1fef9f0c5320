"""The compare pipeline: from a model and options to an Audit. Start at pipeline.py."""
