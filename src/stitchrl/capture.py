"""CUDA graphs. Small networks spend their time launching kernels, and a graph launches them all at once."""

import gc
from collections.abc import Callable

import torch

WARM_UP = 3  # plain calls, in which libraries choose their kernels and make their workspaces


class CudaRecorder:
    """Plain calls and recordings share one stream, because autograd remembers where a weight was last used."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    def run[T](self, work: Callable[[], T]) -> T:
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        with torch.cuda.stream(self.stream):
            result = work()
        main.wait_stream(self.stream)
        return result

    def record[T](self, work: Callable[[], T]) -> Callable[[], T]:
        """Recording runs no kernel, so it changes no weight and uses up no random number."""
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing an older graph would break the recording
        try:
            with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=self.stream):
                result = work()
        finally:
            if collecting:
                gc.enable()

        def replay() -> T:
            graph.replay()
            return result

        return replay


def recorder(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


class Captured[T]:
    """Each call does `work` once. After the first few, it is a replay that overwrites the same result.

    So `work` must read only tensors that are changed in place, keep its shapes, and never wait for the device.
    """

    def __init__(self, work: Callable[[], T], recorder: CudaRecorder) -> None:
        self._work, self._recorder, self._calls = work, recorder, 0
        self._replay: Callable[[], T] | None = None

    def __call__(self) -> T:
        self._calls += 1
        if self._calls <= WARM_UP:
            return self._recorder.run(self._work)
        self._replay = self._replay or self._recorder.record(self._work)
        return self._replay()
