"""Models as graphs of plugins, and the rewrites that fuse them."""
