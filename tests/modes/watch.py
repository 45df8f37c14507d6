"""Lets a test see what a mode made of the step."""

from collections import Counter

from tests.partition.simulate import collectives_of


def watched(mode):
    """The mode, which now lists each program's fallbacks and counts its collectives."""
    partition, mode.fallbacks, mode.collectives, mode.graphs = mode.partition, [], [], []

    def recording(gm):
        result = partition(gm)
        mode.fallbacks += result.fallbacks
        mode.collectives.append(Counter(collectives_of(result.gm)))
        mode.graphs.append([(node.target, node.meta.get("val")) for node in result.gm.graph.nodes])
        return result

    mode.partition = recording
    return mode
