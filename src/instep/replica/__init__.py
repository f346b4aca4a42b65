"""Where arrays live, and how replicas add up their parts."""
