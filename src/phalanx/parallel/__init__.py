"""The kinds of parallelism: ZeRO, tensor and pipeline."""
