"""Sets a converted copy beside its original, piece by piece. Start at converter.py."""
