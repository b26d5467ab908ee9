"""Loads pretrained models with transformers' auto classes, for architectures that Cutline does not implement."""

from pickle import UnpicklingError
from typing import Any

from cutline.errors import CutlineError
from cutline.extras import describe_missing_extra
from cutline.runtime.hub import ModelRepository


def load_auto_model(repository: ModelRepository, auto_class: str, **options: Any) -> Any:
    """Load a frozen model, by default in fp32, without running any of its code. `auto_class` is e.g. `AutoModel`."""
    import torch
    import transformers

    directory = repository.fetch_model()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        network, loading_info = getattr(transformers, auto_class).from_pretrained(
            directory,
            use_safetensors=None if repository.allow_pytorch_weights else True,
            weights_only=True,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
            **{"dtype": torch.float32} | options,
        )
    except ImportError as error:
        if "timm" not in str(error):
            raise
        raise CutlineError(f"{repository.name} {describe_missing_extra('timm')}") from error
    except (ValueError, RuntimeError, UnpicklingError) as error:
        raise CutlineError(
            f"{repository.name} cannot be opened as an {auto_class}: {str(error).splitlines()[0]}"
        ) from error
    network.missing_weights = sorted(loading_info["missing_keys"])  # transformers initialized these randomly.
    return network.eval().requires_grad_(False)


def load_tokenizer(repository: ModelRepository) -> Any:
    import transformers

    directory = repository.fetch_processor_files()
    transformers.logging.set_verbosity_error()
    try:
        return transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False, local_files_only=True)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise CutlineError(f"{repository.name} has no usable tokenizer: {str(error).splitlines()[0]}") from error


def load_processor(repository: ModelRepository) -> tuple[Any, Any]:
    """Return the model's processor (or image processor) and its tokenizer."""
    import transformers

    directory = repository.fetch_processor_files()
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    transformers.logging.set_verbosity_error()
    try:
        processor = transformers.AutoProcessor.from_pretrained(directory, **options)
        if isinstance(processor, transformers.PreTrainedTokenizerBase):  # The model has no combined processor.
            return transformers.AutoImageProcessor.from_pretrained(directory, **options), processor
        return processor, processor.tokenizer
    except (ImportError, OSError, ValueError, AttributeError) as error:
        if "torchvision" in str(error).lower():
            raise CutlineError(f"{repository.name} uses torchvision, so it {describe_missing_extra('timm')}") from error
        raise CutlineError(
            f"{repository.name} has no usable processor: {str(error).strip().splitlines()[0]}"
        ) from error
