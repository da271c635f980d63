"""Reads and writes Hugging Face's model folders."""
