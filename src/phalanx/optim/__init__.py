"""The update: the script's optimizers, run on this rank's shards."""
