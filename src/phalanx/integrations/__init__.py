"""Runs the training loops of other libraries on the engine. Each module needs its library, as an extra."""
