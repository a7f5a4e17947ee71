"""Turns a checkpoint or an engine folder, and the options, into what each rank loads."""
