"""The backend for a model on an OpenAI-compatible server. This module imports no torch."""

import asyncio
import base64
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress

import anyio
from anyio.from_thread import start_blocking_portal
from PIL import Image

from cutline.backends.base import BackendResult, CaptionBackend, CaptionRequest, GenerationConfig
from cutline.backends.chat_client import ChatClient, RejectedParameterError
from cutline.backends.chat_reply import ChatCompletion, UnusableReplyError, parse_candidate
from cutline.backends.decoded_images import MAX_IMAGE_SIZE
from cutline.errors import CutlineError, format_parameter
from cutline.generation.config import DOUBTFUL_THRESHOLD, UNKNOWN_CONFIDENCE, Candidate, DecodingConfig
from cutline.generation.rescoring.config import RescoringConfig
from cutline.media.decoding.jpeg import encode_jpeg
from cutline.media.decoding.loading import load_jpegs
from cutline.media.failures import filter_successes
from cutline.media.images import PictureError, try_compute_content_key
from cutline.progress import escape_control_characters, log_warning
from cutline.runtime.config import RuntimeConfig
from cutline.runtime.endpoint import ModelServerError
from cutline.storage.cache import compute_cache_key

DEFAULT_PROMPT = (
    "Write one factual sentence of at most 25 words that describes this image, for use as its alt text. "
    'Mention only what is clearly visible, and do not begin with "This image" or "A photo of". '
    "Reply with the sentence alone, in plain text."
)
MAX_TOKENS = 2048
"""Includes the tokens of any reasoning."""
READ_AHEAD_FACTOR = 4
"""The number of pending images per concurrent request, so that one slow response does not leave the server idle."""
_CANDIDATE_TEMPERATURE = 0.7
_PROBE_COLOR, _PROBE_PROMPT = "green", "What color is this image? Answer with one English word."

type _PendingResult = tuple[str, list[Future[Candidate | PictureError]]] | BackendResult | PictureError
"""An image's content key with one future per candidate, or a result that needs no request."""


class OpenAIBackend(CaptionBackend):
    decoding = DecodingConfig(beam=1)
    rescoring = RescoringConfig(beam=4)
    doubtful_threshold = DOUBTFUL_THRESHOLD
    supports_workers = False
    follows_instructions = is_multilingual = True
    default_prompt = DEFAULT_PROMPT

    def __init__(self, name: str, runtime: RuntimeConfig, trust_code: bool = False) -> None:
        super().__init__(name, runtime, trust_code)
        if runtime.endpoint is None:
            raise CutlineError(f"openai:{name} runs on a server, so it can only caption, evaluate, serve and teach.")
        self.endpoint, self.concurrency = runtime.endpoint, runtime.endpoint.concurrency
        self.fingerprint = f"openai:{compute_cache_key(name, self.endpoint.base_url, DEFAULT_PROMPT)}"
        self.is_verified = False
        """Whether the server has responded, and the model has been found to receive images."""
        self.rejected_parameters: frozenset[str] = frozenset()
        self._warnings: set[str] = set()

    def get_batch_size(self, prompt: str | None, decoding: DecodingConfig) -> int:
        """Each batch is written in one transaction, whose cost would otherwise limit a fast server."""
        return max(super().get_batch_size(prompt, decoding), self.concurrency)

    def generate(
        self, requests: Sequence[CaptionRequest], config: GenerationConfig
    ) -> Generator[BackendResult | PictureError]:
        if not requests:
            return
        pending, client = deque[_PendingResult](), ChatClient(self.endpoint, self.name, self.warn_once)
        # The event loop runs in its own thread, because a notebook already runs one.
        with (
            start_blocking_portal() as portal,
            portal.wrap_async_context_manager(client),
            closing(load_jpegs((request.image for request in requests), MAX_IMAGE_SIZE)) as jpegs,
        ):
            if not self.is_verified:
                portal.call(client.list_models)
            session = portal.call(_Session, self, client, config.decoding)
            loop = portal.call(asyncio.get_running_loop)  # `portal.start_task_soon` would block until the task starts.
            try:
                for request, jpeg in zip(requests, jpegs, strict=True):
                    if isinstance(jpeg, PictureError):
                        pending.append(jpeg)
                    elif isinstance(key := try_compute_content_key(request.image), PictureError):
                        pending.append(key)
                    elif jpeg.solid_color:
                        pending.append(BackendResult(key, solid_color=jpeg.solid_color))
                    else:
                        arguments = request.prompt or DEFAULT_PROMPT, _encode_data_url(jpeg.content), key
                        futures = [
                            asyncio.run_coroutine_threadsafe(session.request_candidate(*arguments, index), loop)
                            for index in range(config.decoding.beam)
                        ]
                        pending.append((key, futures))
                    while pending and (
                        len(pending) >= READ_AHEAD_FACTOR * self.concurrency
                        or all(future.done() for future in _get_futures(pending[0]))
                    ):
                        yield self._collect_result(pending)
                while pending:
                    yield self._collect_result(pending)
            finally:
                for result in reversed(pending):  # Queued requests first, so that none takes a released slot.
                    for future in reversed(_get_futures(result)):
                        future.cancel()

    def _collect_result(self, pending: deque[_PendingResult]) -> BackendResult | PictureError:
        """Wait for the first item of `pending`, and remove it."""
        replies = [future.result() for future in _get_futures(pending[0])]
        if not isinstance(result := pending.popleft(), tuple):
            return result
        candidates = dict[str, Candidate]()
        for candidate in sorted(filter_successes(replies), key=lambda candidate: -candidate.score):
            candidates.setdefault(candidate.text, candidate)
        if not candidates:
            if isinstance(replies[0], UnusableReplyError):
                return BackendResult(result[0], rejection_reason=str(replies[0]))
            return PictureError(str(replies[0]))
        if self.rejected_parameters:
            self.warn_once(f"The server rejects {', '.join(sorted(self.rejected_parameters))}; its defaults apply.")
        if any(candidate.log_probability is None for candidate in candidates.values()):
            self.warn_once(
                f"The server returns no log-probabilities, so the confidence is unknown. It is written as "
                f"{UNKNOWN_CONFIDENCE}, and such captions are not marked as doubtful."
            )
        return BackendResult(result[0], list(candidates.values()))

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log_warning(escape_control_characters(message))


class _Session:
    """The requests of one `generate` call. All methods run in the event loop."""

    def __init__(self, backend: OpenAIBackend, client: ChatClient, decoding: DecodingConfig) -> None:
        self._backend, self._client, self._decoding = backend, client, decoding
        self._slots, self._probe_lock = anyio.Semaphore(backend.concurrency, fast_acquire=True), anyio.Lock()
        self._fatal_error: CutlineError | None = None

    async def request_candidate(self, prompt: str, image_url: str, key: str, index: int) -> Candidate | PictureError:
        """Each candidate has its own request, because servers ignore or reject `n`, or refuse it at temperature 0."""
        temperature = self._decoding.temperature or (_CANDIDATE_TEMPERATURE if index else 0.0)
        seed = (int(compute_cache_key(key, self._decoding.seed)[:8], 16) + index) % 2**31
        async with self._slots:
            if self._fatal_error:
                raise self._fatal_error
            try:
                completion = await self._request_completion(prompt, image_url, temperature=temperature, seed=seed)
                if not self._backend.is_verified:
                    await self._verify_model(prompt, completion)
            except PictureError as error:
                await self._request_probe()  # If this fails too, the image is not the cause.
                return PictureError(str(error))
        return parse_candidate(completion.choices[0])

    async def _request_completion(self, prompt: str, image_url: str | None, **overrides: object) -> ChatCompletion:
        """Omit the optional parameters that the server rejects. They are remembered once a request succeeds."""
        parameters = {"logprobs": True, "max_tokens": MAX_TOKENS, "temperature": 0.0} | overrides
        rejected_names = set(self._backend.rejected_parameters)
        while not self._fatal_error:
            accepted = {name: value for name, value in parameters.items() if name not in rejected_names}
            try:
                completion = await self._client.request_completion(prompt, image_url, **accepted)
            except RejectedParameterError as error:
                rejected_names.add(error.parameter)
            except PictureError:
                raise
            except CutlineError as error:
                self._fatal_error = error
            else:
                self._backend.rejected_parameters |= rejected_names
                return completion
        raise self._fatal_error

    async def _request_probe(self) -> ChatCompletion:
        """Ask for the color of a generated image. A failure stops the run."""
        try:
            image_url = _encode_data_url(encode_jpeg(Image.new("RGB", (224, 224), _PROBE_COLOR)))
            return await self._request_completion(_PROBE_PROMPT, image_url)
        except PictureError as error:
            self._fatal_error = ModelServerError(
                f"{self._backend.name} at {self._backend.endpoint.base_url} also fails on a test image ({error}). "
                f"Check the server, the model name and {format_parameter('base_url')}, then run the command again."
            )
            raise self._fatal_error from None

    async def _verify_model(self, prompt: str, completion: ChatCompletion) -> None:
        """Detect a server that discards the images for a text-only model, which then invents its captions."""
        backend = self._backend
        async with self._probe_lock:
            if self._fatal_error:
                raise self._fatal_error
            if backend.is_verified:
                return
            if await self._is_image_uncounted(prompt, completion.prompt_token_count):
                reply = parse_candidate((await self._request_probe()).choices[0])
                if isinstance(reply, PictureError) or _PROBE_COLOR not in reply.text.lower():
                    self._fatal_error = ModelServerError(
                        f"{backend.name} does not accept images: the server discards them. Use a vision model."
                    )
                    raise self._fatal_error
            if completion.model and backend.name.lower() not in completion.model.lower():
                backend.warn_once(f"The server responds with the model {completion.model[:200]}, not {backend.name}.")
            backend.is_verified = True

    async def _is_image_uncounted(self, prompt: str, prompt_token_count: int) -> bool:
        """Whether the image added fewer tokens to `prompt` than two words do."""
        with suppress(PictureError):
            if prompt_token_count:
                text_only = await self._request_completion(f"{prompt} Be brief.", None, max_tokens=16)
                return prompt_token_count < text_only.prompt_token_count
        return False


def _get_futures(result: _PendingResult) -> list[Future[Candidate | PictureError]]:
    return result[1] if isinstance(result, tuple) else []


def _encode_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
