"""Is this upgrade safe? Baselines, their verification, and the search through releases."""
