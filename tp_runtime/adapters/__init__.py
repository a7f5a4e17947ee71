"""Adapters as the driver knows them: their files, their names and which of them are on the ranks."""
