"""Ranks a job's layouts from its model's config alone, with the engine's own sharding code and simulator."""
