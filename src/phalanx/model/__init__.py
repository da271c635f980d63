"""What the engine does with a model and its batches locally: loss, precision, recomputation, compilation, fusion."""
