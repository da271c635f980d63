"""From a job's files to its batches: samples, documents, tokens, the store on disk, and packed sequences."""
