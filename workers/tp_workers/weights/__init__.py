"""Reads a rank's ranges of the checkpoint, and puts them in the layouts that the GEMMs take."""
