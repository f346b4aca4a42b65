"""Who and where this process is: the cluster, its peers and its devices."""
