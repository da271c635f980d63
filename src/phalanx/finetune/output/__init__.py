"""A job's `output_dir`: who holds it, what is saved there, and how a run goes on from it."""
