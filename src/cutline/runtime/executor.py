"""`Executor`: maps a function over batches of items, in order. The base class does so in this process."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass

from cutline.runtime.config import RuntimeConfig


@dataclass(frozen=True)
class BatchJob[Model, Item, Result]:
    """`function` and `load_model` must be picklable. A `Path` in them, or in an item, is made readable on a worker."""

    function: Callable[[Model, list[Item]], Iterable[Result]]
    """Yields one result for each item. It receives any number of whole batches, so that it can pipeline them."""
    model: Model
    """The instance that is loaded in this process."""
    load_model: Callable[[RuntimeConfig], Model]
    """Loads the same model on a worker, with the worker's runtime."""
    runtime: RuntimeConfig | None
    """The runtime of `model`, or None if the job runs no network."""
    batch_size: int
    """Items are split among workers only at multiples of this."""
    requires_same_runtime: bool = False
    """Reject a worker whose runtime differs from `runtime`. Required if the driver caches the results."""


class Executor:
    @property
    def is_distributed(self) -> bool:
        """Whether a job that starts now runs in other processes."""
        return False

    def map_batches[Model, Item, Result](
        self, job: BatchJob[Model, Item, Result], items: Iterable[Item], item_count: int
    ) -> Generator[Result]:
        yield from job.function(job.model, list(items))


IN_PROCESS = Executor()
