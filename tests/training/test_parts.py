import pytest
import torch

from cutline.datasets.sample import Sample
from cutline.errors import CutlineError
from cutline.models.base import apply_dropout
from cutline.models.config import TransformerConfig
from cutline.training.batching import collate_rows, pack_captions
from cutline.training.checkpoint import EpochRecord, TrainerState
from cutline.training.recipe import load_recipe
from cutline.training.schedule import ScheduleConfig
from cutline.training.selection import select_samples
from cutline.training.tasks.captioning.losses import IGNORE_INDEX, cross_entropy


@pytest.mark.parametrize("tailoring", [0.0, 0.1])
def test_chunked_cross_entropy_and_its_gradient_equal_the_formula(tailoring):
    torch.manual_seed(0)
    logits = (6 * torch.randn(250, 3000)).requires_grad_()
    targets = (
        logits.topk(5).indices[range(250), torch.arange(250) % 5].masked_fill(torch.arange(250) % 7 == 0, IGNORE_INDEX)
    )
    log_probs, valid_targets = logits.log_softmax(1)[targets != IGNORE_INDEX], targets[targets != IGNORE_INDEX]
    target_log_probs = log_probs[range(len(valid_targets)), valid_targets]
    weight = (target_log_probs.exp() / (tailoring + (1 - tailoring) * target_log_probs.exp())).clamp(min=0.2).detach()
    expected = -(0.9 * weight * target_log_probs + 0.1 * log_probs.mean(1)).sum()
    actual = cross_entropy(logits, targets, 0.1, tailoring)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual / 3, logits), torch.autograd.grad(expected / 3, logits))


def test_dropout_drops_the_given_fraction_and_preserves_the_mean():
    torch.manual_seed(0)
    dropped = apply_dropout(torch.ones(301, 333), 0.3)
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)


def test_smaller_data_sets_default_to_more_epochs_and_smaller_batches():
    small_schedule, large_schedule = (
        ScheduleConfig().resolve_defaults(80, 400),
        ScheduleConfig().resolve_defaults(6000, 30_000),
    )
    assert small_schedule.epochs > large_schedule.epochs and small_schedule.batch < large_schedule.batch
    assert ScheduleConfig(epochs=2, batch=5).resolve_defaults(80, 400) == ScheduleConfig(epochs=2, batch=5)


def test_default_blending_increases_with_caption_diversity():
    configs = [TransformerConfig().resolve_defaults(100, distinct_count) for distinct_count in (20, 100, 300, 900)]
    assert [config.blending for config in configs] == [0, 0, 0.2, 0.4]
    assert load_recipe("fast", {"decoder.blending": 0})[1].decoder.resolve_defaults(100, 900).blending == 0


def test_best_epoch_ties_go_to_the_later_epoch():
    epochs = [EpochRecord(number, {}, score) for number, score in enumerate([5.0, 9.0, None, 9.0, 7.0], 1)]
    assert TrainerState("run", epochs=epochs).best_epoch.number == 4


def test_limit_includes_validation_and_excludes_test_samples():
    samples = [Sample(n, str(n), b"", ("text",), ("train", "train", "val", "test")[n % 4]) for n in range(400)]
    selected_samples = select_samples(samples, 100, 0)
    assert [sample.split for sample in selected_samples] == ["train"] * 85 + ["val"] * 15
    assert select_samples(samples[::-1], 100, 0) == selected_samples != select_samples(samples, 100, 1)


def test_settings_override_the_file_which_overrides_the_defaults(tmp_path):
    (tmp_path / "custom.toml").write_text("[decoder]\nwidth = 64\nlayers = 1", encoding="utf-8-sig")
    decoder = load_recipe(tmp_path / "custom.toml", {"decoder.layers": 2})[1].decoder
    assert (decoder.width, decoder.layers, decoder.heads) == (64, 2, 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoder.layer": 2}, "The nearest is decoder.layers"),
        ({"epochs": 2}, "The nearest is training.epochs"),
        ({"trainng.epochs": 2}, "The nearest is training"),
        ({"training.epochs": "many"}, "training.epochs must be an integer"),
        ({"training.epochs": True}, "training.epochs must be an integer"),
        ({"training.learning_rate": float("nan")}, "must be a number"),
        ({"decoder.width": 30}, "decoder.width, 30, must be a multiple of heads"),
        ({"decoder": 3}, "decoder is a table"),
    ],
)
def test_error_names_the_invalid_setting(settings, message):
    with pytest.raises(CutlineError, match=message):
        load_recipe("fast", settings)


def test_truncated_caption_has_no_eos_target_and_the_next_caption_starts_with_eos():
    inputs, targets = collate_rows(list(pack_captions(None, [[1, 2, 3, 4, 5], [6, 7]], 4)), "cpu")
    assert inputs.tolist() == [[0, 1, 2, 3, 0, 6, 7, 0]]
    assert targets.tolist() == [[1, 2, 3, IGNORE_INDEX, 6, 7, 0, IGNORE_INDEX]]
