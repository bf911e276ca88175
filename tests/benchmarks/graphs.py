"""Capturing calls in a CUDA graph, so that the host's speed plays no part in their time."""


def graph_of(calls, stream=None):
    """Make the calls once, and then capture them. The default is a side stream of torch's."""
    import torch

    for call in calls:
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        for call in calls:
            call()
    return graph
