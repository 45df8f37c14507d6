"""Memory that lasts from one step to the next."""


class BufferPool:
    """The buffers that the programs of one decorated function share."""
