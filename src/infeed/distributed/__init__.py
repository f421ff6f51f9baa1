"""Find the cluster, agree on seeds and on the end, and deal steps to replicas and devices."""
