"""The guard: detects a loss that goes wrong, and stops the job or rolls it back."""
