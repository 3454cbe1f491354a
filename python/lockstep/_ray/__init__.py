"""Ranks on a Ray cluster, and the parts of the Ray Data stage."""
