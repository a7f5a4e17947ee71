"""Quantised weight matrices: the driver describes a whole one, and a rank decodes or quantises the rows that it holds.

Rows are always read whole and cut afterwards, so scales and groups do not depend on the number of ranks.
"""
