"""Context parallelism: where the sequence starts to be shared, and the ops that cross its shards.

A rank holds one run of each sequence, as a `BATCH` shard, on which the usual rules work.
"""
