"""Noise or fault: the judgement, and the patterns in an error. Nothing here runs a model."""
