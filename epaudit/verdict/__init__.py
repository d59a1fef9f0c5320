"""Noise or fault: the envelope, the judgement, and the patterns in an error."""
