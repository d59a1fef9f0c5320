"""From "it differs" to "this is why". Start at finding.py, and then examination.py."""
