"""Training tasks: the models, settings and batches that the training engine runs."""
