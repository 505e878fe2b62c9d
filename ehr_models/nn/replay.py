"""Training steps as CUDA graphs: one launch in place of hundreds."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Replayed:
    """Calls `step`, with `capture` by replaying a graph captured for its arguments' shapes.

    `step` takes tensors, which for a capture may be on the host, and hashable values. It returns nothing: it updates
    weights and running totals in place. It must not read a device value on the host, nor branch on anything but its
    arguments' shapes and its hashable arguments. Each graph draws its own random numbers, so trials can share a device.
    """

    def __init__(self, step: Callable[..., None], device: torch.device, *, capture: bool) -> None:
        self.step = step
        self.device, self.capture = device, capture
        self.seen: set[Hashable] = set()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        if capture:
            self.generator = torch.Generator(device)
            caller = torch.cuda.current_stream(device)
            # The default stream cannot be captured.
            self.stream = torch.cuda.Stream(device) if caller == torch.cuda.default_stream(device) else caller
            self.pool = torch.cuda.graph_pool_handle()  # steps leave nothing behind, so their graphs share memory

    @contextmanager
    def epoch(self, seed: int) -> Iterator[None]:
        """Surround an epoch's steps. Their random numbers follow from `seed`."""
        torch.default_generator.manual_seed(seed)
        if not self.capture:
            if self.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            yield
            return
        caller, stream = torch.cuda.current_stream(self.device), self.stream
        default = torch.cuda.default_generators[stream.device_index]
        borrowed = default.graphsafe_get_state()
        default.graphsafe_set_state(self.generator.manual_seed(seed))
        matmul = torch.backends.cuda.matmul
        precision, matmul.fp32_precision = matmul.fp32_precision, "tf32"  # as cuDNN's layers do by default
        stream.wait_stream(caller)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            caller.wait_stream(stream)
            default.graphsafe_set_state(borrowed)
            matmul.fp32_precision = precision

    def __call__(self, *arguments: Tensor | Hashable) -> None:
        if not self.capture:
            self.step(*arguments)
            return
        key = tuple(argument.shape if isinstance(argument, Tensor) else argument for argument in arguments)
        if key not in self.graphs:
            own = [one.to(self.device, copy=True) if isinstance(one, Tensor) else one for one in arguments]
            if key not in self.seen:
                # The first step of a shape runs plainly: it loads the kernels, which a capture may not do.
                self.step(*own)
                self.seen.add(key)
                return
            self.graphs[key] = self._capture(own), [one for one in own if isinstance(one, Tensor)]
        graph, inputs = self.graphs[key]
        for fixed, given in zip(inputs, (one for one in arguments if isinstance(one, Tensor)), strict=True):
            fixed.copy_(given, non_blocking=True)
        graph.replay()

    def _capture(self, arguments: list[Tensor | Hashable]) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which would stall every other trial on the device.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.pool, capture_error_mode="relaxed")
        try:
            self.step(*arguments)
        finally:
            graph.capture_end()
        return graph
