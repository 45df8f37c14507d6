"""Recovers a step as one graph, with the guards and side effects that go with it."""
