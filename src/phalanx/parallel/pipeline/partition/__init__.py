"""Chooses where a model is split into pipeline stages."""
