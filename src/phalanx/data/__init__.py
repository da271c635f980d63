"""Gives each data-parallel rank its share of the global batch."""
