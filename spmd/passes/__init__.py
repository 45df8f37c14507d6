"""Rewrites of one rank's graph, between the partitioner and the back end."""
