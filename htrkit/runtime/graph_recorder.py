"""Capture of CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor

Computation = Callable[[], Tensor]


class CudaGraphRecorder:
    """Captures graphs into one shared memory pool, which is safe because they never run concurrently."""

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        """cuBLAS keeps one workspace per stream, so graphs that may run concurrently need different `stream`s."""
        self._pool, self._stream = torch.cuda.graph_pool_handle(), stream or torch.cuda.Stream()

    def run_warmup(self, computation: Computation) -> Tensor:
        """Run `computation` on the capture stream, to compile its kernels and allocate library workspaces."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = computation()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def capture_graph(self, computation: Computation) -> Computation:
        """Capture `computation` without executing it, and return a function that replays it."""
        graph = torch.cuda.CUDAGraph()
        # thread_local: the loader's thread continues to pin memory during capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = computation()

        def replay_graph() -> Tensor:
            graph.replay()
            return result.clone()

        return replay_graph
