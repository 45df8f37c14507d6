import pytest
import torch

from spmd.fx import get_output_node


def test_the_output_node_is_found_or_its_absence_reported():
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    with pytest.raises(ValueError, match="no output node"):
        get_output_node(graph)
    output = graph.output([x])
    assert get_output_node(graph) is output
