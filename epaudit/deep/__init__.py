"""Checks that go past the outputs: every node, on the target's own inputs."""
