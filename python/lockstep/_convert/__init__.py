"""Converts what users pass into the values that the C++ code takes, and back."""
