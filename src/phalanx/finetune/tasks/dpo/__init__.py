"""Direct preference optimization (Rafailov et al., 2023) of a causal language model."""
