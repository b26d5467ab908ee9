"""`RayExecutor`: runs a job on a Ray Data actor pool and streams the results back in order.

Items are grouped into tasks of whole batches. Each actor loads the job's model once and then processes many tasks.
"""

import logging
import os
import pickle
import socket
import tempfile
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from cutline.errors import CutlineError
from cutline.progress import log_info
from cutline.runtime.cluster.payloads import (
    MAX_CONCURRENT_FETCHES,
    FileServerActor,
    TaskPayload,
    deserialize_payload,
    serialize_payload,
)
from cutline.runtime.config import detect_runtime, get_openvino_core
from cutline.runtime.executor import BatchJob, Executor
from cutline.storage.paths import redact_secrets

_MAX_CPUS_PER_WORKER = 4  # A decoder gains little from more threads, but each extra worker holds a copy of the model.
_MAX_TASK_ITEMS = 256  # Enough to amortize the startup of the image decoding processes.
_MAX_TASK_BATCHES = 8  # Small batches imply a slow model, and Ray times out after 30 minutes without a result.
_MIN_TASKS_PER_WORKER = 4  # Balances the load, so that the workers finish at about the same time.
_MAX_TASKS_PER_DATASET = 4096  # Bounds the driver's memory. Each dataset loads the model again.
_MAX_RETRIES = 5

type BatchFunction = Callable[[list[Any]], Iterable[Any]]


@dataclass(frozen=True)
class WorkerConfig:
    """The settings that `RayExecutor` sends to every worker."""

    functions: TaskPayload
    """The job's `load_model` and `function`. Unpickling them imports libraries, so `environment` must be set first."""
    file_server: Any
    cpu_count: int
    device: str | None
    batch_size: int | None
    required_runtime: str | None
    """The required `str` of the worker's `RuntimeConfig`, or None to accept any."""
    environment: Mapping[str, str]
    working_directory: Path = field(default_factory=Path.cwd)
    """The driver's working directory, against which relative rescorer names are resolved."""
    cutline_version: str = field(default_factory=lambda: version("cutline"))


class WorkerResult(NamedTuple):
    results: list[Any]
    runtime: str


class Worker:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        # Loaded with the first task, because an error can reach the driver only as a task's result.
        self._process_items: BatchFunction | None = None
        self._runtime_name = ""

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        result: WorkerResult | CutlineError
        try:
            with tempfile.TemporaryDirectory(prefix="cutline") as temporary_directory:
                self._process_items = self._process_items or self._load_job(Path(temporary_directory))
                items = deserialize_payload(
                    pickle.loads(row["payload"]), self._config.file_server, Path(temporary_directory)
                )
                result = WorkerResult(list(self._process_items(items)), self._runtime_name)
        except (CutlineError, OSError) as error:
            result = CutlineError(f"On the Ray node {socket.gethostname()}: {error}")
        return {"result": pickle.dumps(result)}

    def _load_job(self, temporary_directory: Path) -> BatchFunction:
        config = self._config
        if (worker_version := version("cutline")) != config.cutline_version:
            raise CutlineError(
                f"Cutline is version {worker_version} on the worker and {config.cutline_version} on the driver. "
                "Install the same version on every node."
            )
        # Ray does not enforce CPU reservations. By default, each library starts one thread per core of the node.
        os.environ.update(
            config.environment, OMP_NUM_THREADS=str(config.cpu_count), RAYON_NUM_THREADS=str(config.cpu_count)
        )
        runtime = detect_runtime(config.device, config.batch_size)
        self._runtime_name = str(runtime)
        if runtime.engine == "openvino":
            get_openvino_core().set_property("CPU", {"INFERENCE_NUM_THREADS": config.cpu_count})
        if config.required_runtime not in (None, str(runtime)):
            raise CutlineError(
                f"the worker's runtime is {runtime}, but features in the driver's cache must come from "
                f"{config.required_runtime}. "
                "Use identical nodes, or set CUTLINE_PRECISION=fp32, which is the same on all x86-64 processors."
            )
        with suppress(OSError):
            os.chdir(config.working_directory)
        load_model, function = deserialize_payload(config.functions, config.file_server, temporary_directory)
        try:
            return partial(function, load_model(runtime))
        except CutlineError as error:
            raise CutlineError(
                f"{error}\nOnly the model's own directory is sent to the nodes. Any other model must be "
                "downloadable from the hub, in each node's Hugging Face cache, or at the same path as on the driver."
            ) from error


class PoolConfig(NamedTuple):
    worker_count: int
    cpus_per_worker: int
    gpus_per_worker: int


def plan_pool(nodes: Sequence[Mapping[str, float]], use_gpus: bool) -> PoolConfig:
    """Plan one worker per GPU if `use_gpus` and there are any. Otherwise, minimize the number of idle CPUs."""
    node_sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
    if use_gpus and (gpu_nodes := [(cpus, gpus) for cpus, gpus in node_sizes if gpus]):
        return PoolConfig(
            sum(gpus for _, gpus in gpu_nodes),
            min(_MAX_CPUS_PER_WORKER, *(cpus // gpus for cpus, gpus in gpu_nodes)),
            1,
        )
    cpus_per_worker = max(
        range(_MAX_CPUS_PER_WORKER, 0, -1), key=lambda size: sum(cpus // size * size for cpus, _ in node_sizes)
    )
    if not (worker_count := sum(cpus // cpus_per_worker for cpus, _ in node_sizes)):
        raise CutlineError("The Ray cluster has no CPUs. Start its workers first.")
    return PoolConfig(worker_count, cpus_per_worker, 0)


class RayExecutor(Executor):
    def __init__(self, worker_environment: Mapping[str, str], use_gpus: bool) -> None:
        self._worker_environment, self._use_gpus, self._is_busy = worker_environment, use_gpus, False

    @property
    def is_distributed(self) -> bool:
        """One job occupies all workers, so a job that starts meanwhile runs in this process."""
        return not self._is_busy

    def map_batches[Model, Item, Result](
        self, job: BatchJob[Model, Item, Result], items: Iterable[Item], item_count: int
    ) -> Generator[Result]:
        import ray

        if self._is_busy or not item_count:
            yield from super().map_batches(job, items, item_count)
            return
        runtime, precision = job.runtime, os.environ.get("CUTLINE_PRECISION", "")
        use_gpus = self._use_gpus and precision.lower() != "int8"
        if runtime and job.requires_same_runtime:
            use_gpus = runtime.device_type == "cuda"
        pool = plan_pool([node["Resources"] for node in ray.nodes() if node["Alive"]], use_gpus)  # type: ignore[no-untyped-call]
        max_items = min(_MAX_TASK_ITEMS, item_count // (pool.worker_count * _MIN_TASKS_PER_WORKER))
        task_size = job.batch_size * max(1, min(_MAX_TASK_BATCHES, max_items // job.batch_size))
        pool = pool._replace(worker_count=min(pool.worker_count, -(-item_count // task_size)))
        environment = {**self._worker_environment, "CUTLINE_PRECISION": precision}
        environment |= {} if pool.gpus_per_worker else {"CUDA_VISIBLE_DEVICES": ""}
        tasks = (
            {"payload": pickle.dumps(serialize_payload(list(task_items)))}
            for task_items in batched(items, task_size, strict=False)
        )
        seen_runtimes = {str(runtime)}

        with ExitStack() as stack:
            self._is_busy = True
            stack.callback(setattr, self, "_is_busy", False)
            stack.callback(ray.kill, file_server := _start_file_server())
            config = WorkerConfig(
                serialize_payload((job.load_model, job.function)),
                file_server,
                max(1, pool.cpus_per_worker),
                None if self._use_gpus else "cpu",
                runtime.batch_size if runtime else None,
                str(runtime) if job.requires_same_runtime else None,
                environment,
            )
            for rows in batched(tasks, _MAX_TASKS_PER_DATASET, strict=False):
                with closing(_run_tasks(list(rows), config, pool)) as task_results:
                    for results, worker_runtime in task_results:
                        if runtime and worker_runtime not in seen_runtimes:
                            seen_runtimes.add(worker_runtime)
                            log_info(
                                f"Some workers run on {worker_runtime}, not on {runtime}, so a few results may differ."
                            )
                        yield from results


def _start_file_server() -> Any:
    import ray

    driver_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    retry_options = {"max_restarts": -1, "max_task_retries": _MAX_RETRIES}
    return (
        ray.remote(FileServerActor)
        .options(num_cpus=0, label_selector=driver_node, max_concurrency=4 * MAX_CONCURRENT_FETCHES, **retry_options)
        .remote()
    )


def _run_tasks(rows: list[dict[str, bytes]], config: WorkerConfig, pool: PoolConfig) -> Generator[WorkerResult]:
    import ray.data
    from ray.data.exceptions import ExecutionTimeoutError

    logger = logging.getLogger("ray.data")
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        context = dataset.context  # A per-dataset copy, so the program's other datasets keep their settings.
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        # With min_size=1, the job still runs if the cluster is busy or loses nodes.
        actors = ray.data.ActorPoolStrategy(min_size=1, initial_size=pool.worker_count, max_size=pool.worker_count)
        result_dataset = dataset.map(
            Worker,
            compute=actors,
            fn_constructor_args=[config],
            num_cpus=pool.cpus_per_worker,
            num_gpus=pool.gpus_per_worker,
        )
        try:
            blocks: Any = result_dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
            for block in stack.enter_context(closing(iter(blocks))):
                for content in block["result"].to_pylist():
                    if isinstance(result := pickle.loads(content), CutlineError):
                        raise result
                    yield result
        except (ray.exceptions.RayError, ExecutionTimeoutError) as error:
            raise CutlineError(
                f"Ray could not finish the job: {redact_secrets(str(error).strip())}\n"
                "Every node needs Cutline and enough memory for the model. Run the same command to resume."
            ) from error
