"""From a LeRobot dataset, on disk or on the Hub, to checked episodes, arrays and batches."""
