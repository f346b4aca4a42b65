"""Who and where this process is: the cluster, its workers and its devices."""
