"""Runs one stage of a model's own `forward`, replaying what earlier stages recorded. Nothing here communicates."""
