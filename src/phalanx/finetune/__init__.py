"""The job behind `phalanx train`: rows -> documents -> tokens -> packed rows -> steps -> `model/`."""
