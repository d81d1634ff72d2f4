"""The learning method: data sampling, augmentation, batches, losses and optimizers. Start at `method.py`."""
