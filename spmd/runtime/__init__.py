"""Runs compiled programs: the cache, the agreement between ranks and the buffers."""
