"""Models with a vision tower, and the images in a job's data."""
