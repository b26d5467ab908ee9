"""The server's configuration and the services that it creates."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from cutline.annotations.database import get_home_directory
from cutline.annotators.base import AnnotationOptions
from cutline.api.options import GenerationOptions
from cutline.datasets.options import DataOptions
from cutline.errors import CutlineError, format_parameter
from cutline.generation.presets import validate_max_words
from cutline.runtime.config import detect_runtime, validate_runtime_options
from cutline.runtime.endpoint import Endpoint
from cutline.runtime.model_directory import get_trained_task
from cutline.server.messages import PathRedactor
from cutline.server.services.background import BackgroundTask, PriorityGate
from cutline.server.services.batching import RequestBatcher
from cutline.server.services.catalog import Catalog, NotFoundError
from cutline.server.services.drafting import DraftService
from cutline.server.services.fields import FieldService
from cutline.server.services.model_pool import ModelPool
from cutline.server.services.rating import RatingService
from cutline.server.services.review import ReviewService
from cutline.server.services.search import SearchService
from cutline.server.services.thumbnails import ThumbnailService
from cutline.server.services.training import TrainingService
from cutline.server.services.unloading import ModelUnloader
from cutline.storage.cache import compute_cache_key, get_cache_directory
from cutline.storage.paths import parse_user_path
from cutline.text.languages import resolve_language

if TYPE_CHECKING:
    from cutline.models.adaribert.model import AdariBertModel


@dataclass(frozen=True)
class ServerConfig:
    """The options of `cutline serve`."""

    data: str | None = None
    options: DataOptions = field(default_factory=DataOptions)
    model: str | None = None
    matcher: str | None = None
    rate: Sequence[str] = ()
    recipe: str = "auto"
    settings: Mapping[str, object] = field(default_factory=dict)
    trust_code: bool = False
    device: str | None = None
    batch_size: int | None = None
    endpoint: Endpoint | None = None
    annotation: AnnotationOptions = field(default_factory=AnnotationOptions)
    generation: GenerationOptions = field(default_factory=GenerationOptions)
    adaribert: str | None = None

    def __post_init__(self) -> None:
        if self.adaribert is not None and get_trained_task(self.adaribert) != "adaribert":
            raise CutlineError(
                f"{format_parameter('adaribert')} is {self.adaribert!r}, which is not a finished ADARIBERT model. "
                "Train one with `cutline train --recipe adaribert`."
            )
        validate_runtime_options(self.device, self.batch_size)
        validate_max_words(self.generation.max_words)
        resolve_language(self.generation.language, self.generation.translator)


class CollectionServices:
    """The services that require a collection."""

    def __init__(self, catalog: Catalog, config: ServerConfig, app_state: AppState) -> None:
        gate, models, self._drafting = app_state.gate, app_state.models, app_state.drafting
        self.catalog, self._fields = catalog, app_state.fields
        self.load_task = BackgroundTask("Reading the collection", self._load_collection, gate)
        self.search = SearchService(catalog, config.matcher, gate, app_state.get_runtime)
        self.review = ReviewService(catalog, app_state.thumbnails, self._drafting.task.start)
        self.training = TrainingService(
            catalog,
            models,
            gate,
            config.recipe,
            config.settings,
            config.device,
            config.generation,
            self._drafting.switch_model,
        )
        self.ratings = RatingService(catalog, models, self._drafting)

    def _load_collection(self) -> None:
        if self.catalog.is_directory and not self.catalog.entries:
            self.catalog.list_images()
            self.search.task.start()
        self.catalog.load()
        self._drafting.restore_drafts()
        self.search.task.start()
        self._drafting.task.start()
        if self._fields.is_enabled:
            self._fields.task.start()


class AppState:
    """Cheap to construct. `start` begins reading, model loading, indexing and drafting in the background."""

    def __init__(self, config: ServerConfig) -> None:
        catalog, directory = None if config.data is None else Catalog(config.data, config.options), None
        if catalog:
            collection_hash = compute_cache_key(os.path.realpath(catalog.path), config.options.text_column)[:8]
            slug = re.sub(r"[^0-9A-Za-z]+", "-", catalog.path.stem)[:40]
            directory = get_home_directory().absolute() / "models" / f"{slug}-{collection_hash}"
        self.gate = PriorityGate()
        # Called in the background, because detection imports an inference library.
        self.get_runtime = cache(
            lambda: replace(detect_runtime(config.device, config.batch_size), endpoint=config.endpoint)
        )
        self.models = ModelPool(
            [config.model, *config.rate], directory, config.trust_code, self.gate, self.get_runtime, config.generation
        )
        self.thumbnails, self.batcher = ThumbnailService(), RequestBatcher(self.models)
        self.fields = FieldService(
            catalog, config.annotation, config.matcher, self.gate, self.get_runtime, config.generation
        )
        self.drafting = DraftService(catalog, self.models, self.gate, self.fields)
        self.adaribert_directory = config.adaribert
        self._adaribert: AdariBertModel | None = None
        self.optional_collection = CollectionServices(catalog, config, self) if catalog else None
        self.unloader = ModelUnloader(self.models, self._count_task_runs)
        # For these paths a message keeps the last component, which the page shows too.
        named_paths = filter(
            None,
            (
                catalog.path if catalog else None,
                config.options.images,
                config.model,
                config.matcher,
                config.adaribert,
                config.generation.translator,
                config.generation.preset,
                *config.rate,
            ),
        )
        server_directories = get_home_directory(), get_cache_directory(), Path(tempfile.gettempdir()), directory
        self.redact_paths = PathRedactor(
            [*(parse_user_path(path).absolute().parent for path in named_paths), *filter(None, server_directories)]
        )

    @property
    def collection(self) -> CollectionServices:
        if self.optional_collection is None:
            raise NotFoundError("No collection is served. Start the server as `cutline serve DIRECTORY`.")
        return self.optional_collection

    def load_adaribert(self) -> AdariBertModel:
        """Load the model on first use."""
        if self.adaribert_directory is None:
            raise NotFoundError("No ADARIBERT model is served. Name one with the server option “adaribert”.")
        with self.gate.model_load_lock:
            from cutline.models.adaribert.model import AdariBertModel

            self._adaribert = self._adaribert or AdariBertModel(self.adaribert_directory, self.get_runtime())
        return self._adaribert

    @property
    def tasks(self) -> dict[str, BackgroundTask]:
        collection = self.optional_collection
        tasks = {"reading": collection.load_task, "indexing": collection.search.task} if collection else {}
        tasks["drafting"] = self.drafting.task
        return tasks | ({"annotating": self.fields.task} if self.fields.is_enabled else {})

    def _count_task_runs(self) -> int | None:
        tasks = self.tasks.values()
        return None if any(task.is_running for task in tasks) else sum(task.run_count for task in tasks)

    def serialize_tasks(self) -> dict[str, dict[str, object]]:
        """Return the status of each background task and of training, without server paths."""
        statuses = {name: task.status for name, task in self.tasks.items()}
        if self.optional_collection:
            statuses["training"] = self.optional_collection.training.status
        return {
            name: asdict(status)
            | {
                "notes": list(map(self.redact_paths, status.notes)),
                "error": status.error and self.redact_paths(status.error),
            }
            for name, status in statuses.items()
        }

    def start(self) -> None:
        """Start the background tasks. A further call rescans the collection and retries failed tasks."""
        for task in [self.optional_collection.load_task] if self.optional_collection else self.tasks.values():
            task.start()

    def close(self) -> None:
        for task in self.tasks.values():
            task.close()
        if self.optional_collection:
            self.optional_collection.training.cancel()
        self.batcher.close()
        self.unloader.close()
