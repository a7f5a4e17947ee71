"""Layers. Calling one adds its nodes to a rank's `Builder` and returns the name of its output."""
