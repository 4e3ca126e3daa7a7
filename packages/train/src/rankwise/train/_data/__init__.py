"""Giving each rank its part of the data."""
