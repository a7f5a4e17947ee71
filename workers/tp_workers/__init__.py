"""What runs in each rank. Private: use `tp_runtime`."""
