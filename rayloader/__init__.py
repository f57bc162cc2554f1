"""A data loader for model training, with Ray actors as its workers."""
