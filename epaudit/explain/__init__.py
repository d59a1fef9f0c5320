"""From "it differs" to "this is why": cause, culprit, arbiter and reproducer."""
