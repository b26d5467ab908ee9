"""Recipes for caption models, and validation of their combinations of settings."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from cutline.generation.config import DecodingConfig
from cutline.generation.rescoring.config import RescoringConfig
from cutline.generation.smolvlm import BaseModelConfig
from cutline.models.config import DecoderConfig, RecurrentConfig, TransformerConfig, get_decoder_config_type
from cutline.text.paraphrases.augmentation import ParaphraseConfig
from cutline.text.vocabulary import VocabularyConfig
from cutline.training.encoder_tuning import TuningConfig
from cutline.training.schedule import ScheduleConfig
from cutline.training.tasks.captioning.self_critical import SelfCriticalConfig
from cutline.vision.backbone import DEFAULT_CAPTION_MODEL, EncoderConfig
from cutline.vision.regions import RegionsConfig


@dataclass(frozen=True)
class CaptionSchedule(ScheduleConfig):
    alpha: float = 0.0
    """The weight of the attention coverage loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha < 0:
            raise ValueError("alpha must be at least 0")


@dataclass(frozen=True)
class LoraSchedule(CaptionSchedule):
    batch: int = 4
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha or not self.batch:
            raise ValueError("batch must be at least 1 for an adapter, and alpha 0")

    def resolve_defaults(self, image_count: int, caption_count: int) -> Self:
        return replace(self, epochs=self.epochs or min(8, max(1, round(2 * (400 / caption_count) ** 0.5))))


@dataclass(frozen=True)
class LoraDecodingConfig(DecodingConfig):
    beam: int = 3


@dataclass(frozen=True)
class LoraConfig:
    rank: int = 16
    layers: int = 0
    """The number of final layers that get adapters. 0 means all."""

    def __post_init__(self) -> None:
        if not (1 <= self.rank <= 256 and self.layers >= 0):
            raise ValueError("rank must be from 1 to 256, and layers at least 0")


@dataclass(frozen=True)
class ComparisonConfig:
    pictures: int = 40
    """The number of validation images on which the trained model is compared with baselines. 0 skips this."""
    model: str = DEFAULT_CAPTION_MODEL

    def __post_init__(self) -> None:
        if self.pictures < 0 or self.pictures == 1:
            raise ValueError("pictures must be 0, or at least 2")


@dataclass(frozen=True)
class LoraRecipe:
    task: Literal["adapt"] = "adapt"
    base: BaseModelConfig = field(default_factory=BaseModelConfig)
    adapter: LoraConfig = field(default_factory=LoraConfig)
    training: LoraSchedule = field(default_factory=LoraSchedule)
    self_critical: SelfCriticalConfig = field(default_factory=SelfCriticalConfig)
    decoding: LoraDecodingConfig = field(default_factory=LoraDecodingConfig)
    rescoring: RescoringConfig = field(default_factory=RescoringConfig)
    comparison: ComparisonConfig = field(default_factory=ComparisonConfig)


@dataclass(frozen=True)
class CaptionRecipe:
    task: Literal["caption"] = "caption"
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    regions: RegionsConfig = field(default_factory=RegionsConfig)
    vocabulary: VocabularyConfig = field(default_factory=VocabularyConfig)
    paraphrases: ParaphraseConfig = field(default_factory=ParaphraseConfig)
    decoder: DecoderConfig = field(default_factory=TransformerConfig, metadata={"choose": get_decoder_config_type})
    training: CaptionSchedule = field(default_factory=CaptionSchedule)
    tuning: TuningConfig = field(default_factory=TuningConfig)
    self_critical: SelfCriticalConfig = field(default_factory=SelfCriticalConfig)
    decoding: DecodingConfig = field(default_factory=DecodingConfig)
    rescoring: RescoringConfig = field(default_factory=RescoringConfig)
    comparison: ComparisonConfig = field(default_factory=ComparisonConfig)

    def __post_init__(self) -> None:
        decoder, has_regions = self.decoder, self.regions.source != "none"
        if isinstance(decoder, RecurrentConfig) and decoder.attention == "none":
            if has_regions:
                raise ValueError("a decoder without attention cannot use regions. Set decoder.attention=soft")
            if self.training.alpha:
                raise ValueError("training.alpha needs attention. Set it to 0, or set decoder.attention=soft")
        if has_regions and isinstance(decoder, TransformerConfig) and decoder.channels:
            raise ValueError("decoder.channels needs the grid and cannot use regions. Set decoder.channels=0")
        if has_regions and self.tuning.epochs and self.regions.features == "cropped":
            raise ValueError("an encoder cannot be fine-tuned on cropped regions. Set regions.features=pooled")
