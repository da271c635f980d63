"""What a job can train. A task gives the model's class, the encoding of samples, their collation and the loss."""
