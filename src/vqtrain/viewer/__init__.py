"""`vqtrain view`: datasets and recordings in Rerun."""
