"""Holds a graph to the model that it was exported from, and says what the export has lost."""
