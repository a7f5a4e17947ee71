"""Runs a rank's shard: the forward pass, CUDA graphs, the LM head and sampling."""
