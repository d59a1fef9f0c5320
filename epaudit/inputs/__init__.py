"""The values that a model is run on: read from files, adapted, or generated."""
