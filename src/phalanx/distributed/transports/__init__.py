"""The backends that move tensors for a `Group`. `base.py` has their interface and its rules."""
