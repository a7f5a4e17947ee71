"""Layers. Calling one adds its nodes to a rank's `GraphBuilder` and returns the name of its output."""
