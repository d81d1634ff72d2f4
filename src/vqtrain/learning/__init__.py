"""The method: what is imitated and how often, augmentation, batches, side targets and optimizers."""
