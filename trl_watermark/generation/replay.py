"""Running a step as a CUDA graph: a GPU's kernels for one token take less time than Python needs to start them."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from trl_watermark.errors import first_line

logger = logging.getLogger(__name__)


class Replay:
    """Calls `step` once, records the second call, and replays the record from then on. On a CPU it only calls.

    `step` must change its state in place, on the device, and always get one shape.
    """

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self.step = step
        self._is_recordable: bool | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if not inputs.is_cuda or self._is_recordable is False:
            return self.step(inputs)
        if self._is_recordable is None:
            return self._rehearse(inputs)
        if self._graph is None:
            try:
                self._graph = self._record(inputs)
            except RuntimeError as error:  # A recording runs nothing, so the step is still to be taken.
                logger.warning("This model's steps can't be recorded, and will be slower: %s", first_line(error))
                self._is_recordable = False
                return self.step(inputs)
        self._inputs.copy_(inputs)
        self._graph.replay()
        return self._outputs.clone()

    def _rehearse(self, inputs: Tensor) -> Tensor:
        """Load the step's kernels, and see whether it waits for the GPU, as routing among experts may.

        Such a step can't be recorded, and a failed recording can leave the GPU's random numbers unusable.
        """
        with _recorder(inputs.device).stream_in_turn(), warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("ignore")
            previous = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            warnings.simplefilter("always", UserWarning)
            try:
                outputs = self.step(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(previous)
        self._is_recordable = not waits
        if waits:
            logger.info("This model's steps aren't replayed: %s", waits[0].message)
        return outputs.clone()

    def _record(self, inputs: Tensor) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would also empty the allocator's cache, which costs more than the recording."""
        recorder, graph = _recorder(inputs.device), torch.cuda.CUDAGraph()
        self._inputs = inputs.clone()
        with recorder.stream_in_turn():
            # Other threads, such as NCCL's watchdog, may go on using the GPU.
            graph.capture_begin(recorder.latest.pool() if recorder.latest else None, capture_error_mode="thread_local")
            try:
                self._outputs = self.step(self._inputs)
            finally:
                graph.capture_end()
        recorder.latest = graph
        return graph


@dataclass
class _Recorder:
    """A GPU's stream for recording. Its latest graph is kept, so that the next reuses that one's working memory."""

    stream: torch.cuda.Stream
    latest: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def stream_in_turn(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(usual)
        with torch.cuda.stream(self.stream):
            yield
        usual.wait_stream(self.stream)


@cache
def _recorder(device: torch.device) -> _Recorder:
    return _Recorder(torch.cuda.Stream(device))
