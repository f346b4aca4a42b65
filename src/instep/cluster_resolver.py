"""Resolvers, which tell a strategy the cluster and this process's task in it."""

from instep.cluster.detection import find_cluster
from instep.cluster.kubernetes import IndexedJobClusterResolver
from instep.cluster.mpi import OpenMPIClusterResolver
from instep.cluster.resolvers import ClusterResolver, SimpleClusterResolver, TFConfigClusterResolver, UnionResolver
from instep.cluster.slurm import SlurmClusterResolver

__all__ = [
    "ClusterResolver",
    "IndexedJobClusterResolver",
    "OpenMPIClusterResolver",
    "SimpleClusterResolver",
    "SlurmClusterResolver",
    "TFConfigClusterResolver",
    "UnionResolver",
    "find_cluster",
]
