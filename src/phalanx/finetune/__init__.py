"""The job behind `phalanx train`: files -> documents -> tokens -> packed sequences -> steps -> `model/`."""
