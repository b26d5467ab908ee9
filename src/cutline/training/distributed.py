"""Data-parallel training across the processes that `torchrun` or `accelerate launch` starts."""

import atexit
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from cutline.errors import CutlineError, format_parameter
from cutline.progress import logger
from cutline.runtime.config import RuntimeConfig

_ITEMS_PER_GATHER = 128
# The main process may paraphrase for hours. A crashed process is still detected immediately, by its closed socket.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


class _PeerError(CutlineError):
    """Sent by a process that failed, and raised in the other processes."""


class BatchShard(NamedTuple):
    """The rows of a global batch that one process computes."""

    rows: slice
    batch_size: int
    loss_weight: int
    """Scales the shard's loss sum so that the mean over processes equals the sum over the global batch."""

    def pad_to_batch(self, local_rows: Tensor) -> Tensor:
        """Add zeros for the rows of the other processes."""
        return F.pad(local_rows, (0, 0) * (local_rows.ndim - 1) + (self.rows.start, self.batch_size - self.rows.stop))


@dataclass(frozen=True)
class ProcessGroup:
    """Collective operations, which every process must call in the same order. They are no-ops in a single process."""

    rank: int = 0
    world_size: int = 1
    _device_groups: dict[str, Any] = field(default_factory=dict)
    """The torch process group for each device type. Python objects use the CPU group."""

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def assign_gpus(self, device: str) -> None:
        """Make the GPU of each process's local rank its current device, and create the NCCL group once."""
        if device != "cuda":
            raise CutlineError(
                f"Under a launcher each process has its own GPU. Use {format_parameter('device', 'cuda')}."
            )
        local_rank = int(os.environ["LOCAL_RANK"])
        if any(self.all_gather(local_rank >= torch.cuda.device_count())):
            raise CutlineError("A machine has more processes than GPUs. Start one process for each GPU.")
        torch.cuda.set_device(local_rank)
        if "cuda" not in self._device_groups:
            self._device_groups["cuda"] = distributed.new_group(backend="nccl")

    def get_shard(self, batch_size: int) -> BatchShard:
        """If `batch_size` is less than `world_size`, every process gets the whole batch."""
        if batch_size < self.world_size:
            return BatchShard(slice(0, batch_size), batch_size, 1)
        rows = slice(batch_size * self.rank // self.world_size, batch_size * (self.rank + 1) // self.world_size)
        return BatchShard(rows, batch_size, self.world_size)

    def all_gather[T](self, value: T) -> list[T]:
        """Return each process's value. Every collective starts with this call, which raises a peer's error."""
        values = [value] * self.world_size
        if self.world_size > 1:
            try:
                distributed.all_gather_object(values, value, self._device_groups["cpu"])
            except RuntimeError as error:
                raise _PeerError("Another process of this run has exited. Run the same command to resume.") from error
        for peer_value in values:
            if isinstance(peer_value, _PeerError):
                raise peer_value
        return values

    def map_sharded[T, R](self, items: Sequence[T], function: Callable[[Sequence[T]], Generator[R]]) -> Generator[R]:
        """Apply `function` to this process's shard of `items`, and yield the results for all items in order."""
        with closing(function(items[self.rank :: self.world_size])) as results:
            if self.world_size == 1:
                yield from results
                return
            for start in range(0, len(items), _ITEMS_PER_GATHER * self.world_size):
                chunks = self.all_gather(list(islice(results, _ITEMS_PER_GATHER)))
                for index in range(min(_ITEMS_PER_GATHER * self.world_size, len(items) - start)):
                    yield chunks[index % self.world_size][index // self.world_size]

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block in the main process first, so that the other processes reuse what it caches."""
        if not self.is_main_process:
            self.all_gather(None)
        yield
        if self.is_main_process:
            self.all_gather(None)

    def broadcast_weights(self, network: nn.Module) -> None:
        """Copy the main process's weights, because a plug-in decoder may initialize from an unseeded generator."""
        if self.world_size > 1:
            state = {name: value.cpu() for name, value in network.state_dict().items()} if self.is_main_process else {}
            network.load_state_dict(self.all_gather(state)[0])

    def all_reduce_in_place(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor's values with their mean over the processes."""
        if self.world_size > 1:
            device = "cuda" if "cuda" in self._device_groups else "cpu"
            buffer = torch.cat([tensor.flatten().to(device, torch.float32) for tensor in tensors])
            self.all_gather(None)
            distributed.all_reduce(buffer, group=self._device_groups[device])
            means = buffer.div_(self.world_size).split([tensor.numel() for tensor in tensors])
            for tensor, mean in zip(tensors, means, strict=True):
                tensor.copy_(mean.view_as(tensor))

    def all_reduce_mean(self, value: Tensor) -> Tensor:
        """Return the differentiable mean over the processes."""
        mean: Tensor = value if self.world_size == 1 else _AllReduceMean.apply(value, self)
        return mean

    def gather_rows(self, shard: BatchShard, local_rows: Tensor) -> Tensor:
        """Return the rows of the global batch. The operation is differentiable."""
        if self.world_size == 1:
            return local_rows
        return self.all_reduce_mean(shard.pad_to_batch(local_rows.float()) * shard.loss_weight).to(local_rows.dtype)


class _AllReduceMean(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, group: ProcessGroup) -> Tensor:
        context.group = group
        group.all_reduce_in_place([mean := value.to(torch.float32, copy=True)])
        return mean

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return context.group.all_reduce_mean(grad_output), None


SINGLE_PROCESS = ProcessGroup()
_current_group = ContextVar("process_group", default=SINGLE_PROCESS)


def get_current_group() -> ProcessGroup:
    return _current_group.get()


@contextmanager
def init_distributed(runtime: RuntimeConfig) -> Iterator[ProcessGroup]:
    """Run the block in the launcher's process group, if any. An error in one process is raised in all of them."""
    group = get_launcher_group()
    if group.world_size > 1 and runtime.device_type == "cuda":
        group.assign_gpus(runtime.device)
    token = _current_group.set(group)
    try:
        yield group
        group.all_gather(None)
    except Exception as error:
        if not isinstance(error, _PeerError):
            is_expected = isinstance(error, CutlineError | OSError)
            with suppress(_PeerError):
                group.all_gather(_PeerError(f"Process {group.rank}: {error if is_expected else repr(error)}"))
        with suppress(_PeerError):
            group.all_gather(None)  # A barrier after cleanup: the launcher kills all processes when the first exits.
        raise
    finally:
        _current_group.reset(token)


@cache
def get_launcher_group() -> ProcessGroup:
    """Join the launcher's process group, and disable Cutline's logger in all but the main process."""
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return SINGLE_PROCESS
    if not distributed.is_initialized():  # The user's script may have initialized it.
        try:
            distributed.init_process_group("gloo")
        except (ValueError, RuntimeError) as error:
            raise CutlineError(
                f"WORLD_SIZE is set, but the process group cannot be initialized: {error}. "
                "Unset WORLD_SIZE to train in a single process."
            ) from error
    device_groups = {"cpu": distributed.new_group(timeout=_COLLECTIVE_TIMEOUT, backend="gloo")}
    atexit.register(_destroy_groups, device_groups)
    group = ProcessGroup(distributed.get_rank(), distributed.get_world_size(), device_groups)
    logger.disabled = not group.is_main_process
    return group


def _destroy_groups(device_groups: dict[str, Any]) -> None:
    # Dropping the last reference stops a group's threads, which abort the process if they free a tensor at shutdown.
    device_groups.clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
