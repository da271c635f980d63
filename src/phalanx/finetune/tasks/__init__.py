"""What a job can train. `interface.py` defines a task, each folder holds one, and `registry.py` chooses among them."""
