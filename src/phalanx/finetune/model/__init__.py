"""What a job trains: the model, its adapter and its optimizer."""
