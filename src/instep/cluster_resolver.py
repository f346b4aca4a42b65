"""Resolvers, which tell a strategy the cluster and this process's task in it."""

from instep.cluster.resolvers import ClusterResolver, SimpleClusterResolver, TFConfigClusterResolver

__all__ = ["ClusterResolver", "SimpleClusterResolver", "TFConfigClusterResolver"]
