"""Split batches between the replicas, and carry them to the devices."""
