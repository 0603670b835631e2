"""Tensor parallelism's processes. Rank 0 decides everything, and the others repeat what it does to the model."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
_MIRRORED: dict[str, Callable[..., Any]] = {}


class OutOfStep(BaseException):
    """Not an Exception, since no step can follow: it must stop the engine rather than fail a request."""


def mirrored(function: F) -> F:
    """For a function of a model and host data, which every rank has to run on its own share."""
    _MIRRORED[function.__name__] = function

    @functools.wraps(function)
    def leading(model: Any, *arguments: Any) -> Any:
        return model.ranks.lead(function, model, arguments) if model.ranks else function(model, *arguments)

    return cast(F, leading)


def place_in_job() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys():
        raise ValueError("tensor_parallel needs a process for each share: launch with torchrun --nproc-per-node N")
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Ranks:
    """Orders go through gloo, where a rank can wait for as long as the engine is idle, and notices a death."""

    def __init__(self, device: torch.device) -> None:
        self.rank = place_in_job()[0]
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self._orders: Any = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=10_000))
        self._data: Any = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
        self._inside = False

    def least(self, *values: int) -> list[int]:
        dist.all_reduce(own := torch.tensor(values), dist.ReduceOp.MIN, self._orders)
        return own.tolist()

    def total(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor := tensor.contiguous(), group=self._data)
        return tensor

    def lead(self, function: Callable[..., Any], model: Any, arguments: tuple[Any, ...]) -> Any:
        if self._inside:
            return function(model, *arguments)
        self._inside = True
        try:
            dist.broadcast_object_list([(function.__name__, arguments)], 0, self._orders)
            result = function(model, *arguments)
        except Exception as error:
            raise OutOfStep(f"a tensor-parallel step failed, or another rank has died: {error!r}") from error
        self._inside = False
        return result

    def follow(self, model: Any) -> None:
        """Until rank 0 closes. Signals are left to it, so that it can finish the requests under way."""
        self._inside = True
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            signal.signal(number, signal.SIG_IGN)
        order: list[Any] = [None]
        with torch.inference_mode():
            while True:
                dist.broadcast_object_list(order, 0, self._orders)
                name, arguments = order[0]
                if name not in _MIRRORED:
                    break
                _MIRRORED[name](model, *arguments)
        self.close()

    def close(self) -> None:
        """After a failure, closing the connections is what tells the other ranks."""
        if not self._inside:
            self._inside = True
            with contextlib.suppress(RuntimeError):
                dist.broadcast_object_list([("close", ())], 0, self._orders)
        dist.destroy_process_group(self._orders)
        del self._orders  # first, since NCCL may wait for ranks that are still waiting for an order
        dist.destroy_process_group(self._data)
        del self._data
