"""Finding the episodes that spoil a dataset, by comparing each with its fellows. It only advises."""
