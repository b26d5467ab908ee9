"""The training loop: phases, validation, best-epoch selection, checkpointing and resuming."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from cutline.errors import CutlineError, format_parameter
from cutline.progress import log_info, track_progress
from cutline.runtime.config import RuntimeConfig
from cutline.training import checkpoint
from cutline.training.checkpoint import EpochRecord, TrainerState
from cutline.training.distributed import get_current_group
from cutline.training.schedule import ScheduleConfig

CHECKPOINT_INTERVAL_SECONDS = 10.0

type _StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class Phase[Batch]:
    """Consecutive epochs with their own optimizer. A phase starts from the best weights so far."""

    schedule: ScheduleConfig
    parameter_groups: Sequence[tuple[Sequence[nn.Parameter], float]]
    """The parameters to train, each group with its peak learning rate."""
    create_batches: Callable[[np.random.Generator], Sequence[Batch]]
    """Returns the batches of one epoch. The batch count must be constant."""
    compute_losses: Callable[[Batch], dict[str, Tensor]]
    """Returns named losses, whose sum is minimized. The names are stored in checkpoints and the training record.

    Every process receives the global batch, and the losses are averaged over the processes. An implementation that
    computes only its `BatchShard` must therefore multiply its sum by `loss_weight`.
    """
    validate: Callable[[], float]
    """Returns the validation score. Higher is better."""
    max_validations: int
    """The maximum number of epochs to validate. They are evenly spaced and include the last epoch."""


class Task(Protocol):
    score_name: str

    @property
    def network(self) -> nn.Module:
        """All state to checkpoint. It must exclude large frozen weights."""

    @property
    def phases(self) -> Sequence[Phase[Any]]: ...


def fit(
    task: Task,
    seed: int,
    runtime: RuntimeConfig,
    checkpoint_path: Path,
    state: TrainerState,
    checkpoint_every_step: bool = False,
) -> None:
    """Train `task`, resuming from `state` and the checkpoint, and restore the best epoch's weights at the end."""
    network, phases, group = task.network, task.phases, get_current_group()
    group.broadcast_weights(network)
    best_weights, optimizer_state = _restore_checkpoint(checkpoint_path, network) if state.step else ({}, {})
    batch_counts = [len(phase.create_batches(np.random.default_rng(0))) for phase in phases]
    total_steps = sum(count * phase.schedule.epochs for count, phase in zip(batch_counts, phases, strict=True))
    # Without loss scaling, bf16 is the only safe half-precision type.
    cuda_bf16 = runtime.device_type == "cuda" and runtime.dtype != "fp32" and torch.cuda.is_bf16_supported(False)
    autocast = torch.autocast(runtime.device_type, torch.bfloat16, enabled=cuda_bf16 or runtime.dtype == "bf16")
    saved_at, end_step, last_epoch = time.monotonic(), 0, 0

    with track_progress("Training", total_steps, state.step) as advance:
        for phase, steps_per_epoch in zip(phases, batch_counts, strict=True):
            phase_steps = steps_per_epoch * phase.schedule.epochs
            start_step, end_step, last_epoch = end_step, end_step + phase_steps, last_epoch + phase.schedule.epochs
            optimizer = _create_optimizer(phase, optimizer_state if start_step < state.step < end_step else {})
            if state.step == start_step and best_weights:
                network.load_state_dict(best_weights)
            while state.step < end_step:
                batches = phase.create_batches(np.random.default_rng([seed, len(state.epochs)]))
                for batch in batches[(state.step - start_step) % steps_per_epoch :]:
                    # Seeding each step makes a resumed run draw the same random numbers as an uninterrupted run.
                    torch.manual_seed(np.random.SeedSequence([seed, state.step, 1]).generate_state(1).item())
                    network.train()
                    with autocast:
                        losses = phase.compute_losses(batch)
                    lr_multiplier = phase.schedule.get_lr_multiplier(state.step - start_step, phase_steps)
                    for name, loss in _step_optimizer(optimizer, losses, lr_multiplier):
                        state.loss_sums[name] = state.loss_sums.get(name, 0.0) + loss
                    if not math.isfinite(sum(state.loss_sums.values())):
                        checkpoint_path.unlink(missing_ok=True)
                        raise CutlineError(
                            f"Training diverged. Use {format_parameter('set')} to lower training.learning_rate."
                        )
                    state.step += 1
                    advance(1)
                    is_epoch_end = (state.step - start_step) % steps_per_epoch == 0
                    if is_epoch_end and _finish_epoch(task, phase, state, steps_per_epoch, last_epoch):
                        best_weights = {name: value.clone() for name, value in network.state_dict().items()}
                    is_due = time.monotonic() - saved_at >= CHECKPOINT_INTERVAL_SECONDS
                    if (is_due or checkpoint_every_step or state.step == total_steps) and group.is_main_process:
                        tensors = _collect_tensors(network, optimizer, best_weights)
                        checkpoint.save_checkpoint(checkpoint_path, state, tensors)
                        saved_at = time.monotonic()
    network.load_state_dict(best_weights)
    network.eval()


def _create_optimizer(phase: Phase[Any], optimizer_state: dict[int, _StateDict]) -> torch.optim.Optimizer:
    # Checkpoints store the optimizer state by parameter index, so the order of the groups must not change.
    parameter_groups = [
        {"params": [p for p in parameters if (p.ndim > 1) == is_matrix], "weight_decay": decay, "peak": learning_rate}
        for parameters, learning_rate in phase.parameter_groups
        for is_matrix, decay in ((True, phase.schedule.weight_decay), (False, 0.0))
    ]
    optimizer = torch.optim.AdamW(parameter_groups, betas=(0.9, 0.98), fused=True)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": optimizer_state})
    return optimizer


def _step_optimizer(
    optimizer: torch.optim.Optimizer, losses: dict[str, Tensor], lr_multiplier: float
) -> list[tuple[str, float]]:
    """Backpropagate, update the weights and return the losses of the global batch."""
    torch.autograd.backward([loss for loss in losses.values() if loss.requires_grad])
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    loss_values = [loss.detach() for loss in losses.values()]
    get_current_group().all_reduce_in_place([*(weight.grad for weight in weights), *loss_values])
    nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
    for group in optimizer.param_groups:
        group["lr"] = lr_multiplier * group["peak"]
    optimizer.step()
    optimizer.zero_grad()
    return [(name, value.item()) for name, value in zip(losses, loss_values, strict=True)]


def _finish_epoch(task: Task, phase: Phase[Any], state: TrainerState, step_count: int, last_epoch: int) -> bool:
    """Validate the epoch if it is due, record it in `state`, and return whether it is the best so far."""
    number = len(state.epochs) + 1
    losses = {name: total / step_count for name, total in state.loss_sums.items()}
    task.network.eval()
    is_due = (last_epoch - number) % math.ceil(phase.schedule.epochs / phase.max_validations) == 0
    # All processes use the main process's score, so that rounding cannot make them select different epochs.
    score = get_current_group().all_gather(phase.validate())[0] if is_due else None
    state.epochs.append(EpochRecord(number, losses, score))
    state.loss_sums = {}
    if score is None:
        return False
    epoch_count = sum(task_phase.schedule.epochs for task_phase in task.phases)
    log_info(f"Epoch {number}/{epoch_count}: loss {sum(losses.values()):.3f}, validation {task.score_name} {score:.1f}")
    return state.best_epoch.number == number


def _collect_tensors(network: nn.Module, optimizer: torch.optim.Optimizer, best_weights: _StateDict) -> _StateDict:
    sections = {"network": network.state_dict(), "best": best_weights, **optimizer.state_dict()["state"]}
    return {f"{prefix}/{name}": t.contiguous() for prefix, tensors in sections.items() for name, t in tensors.items()}


def _restore_checkpoint(path: Path, network: nn.Module) -> tuple[_StateDict, dict[int, _StateDict]]:
    """Load the weights into `network`, and return the best epoch's weights and the optimizer state."""
    sections: dict[str, _StateDict] = {}
    for key, tensor in safetensors.torch.load(path.read_bytes()).items():
        prefix, name = key.split("/")
        sections.setdefault(prefix, {})[name] = tensor
    network.load_state_dict(sections.pop("network"))
    return sections.pop("best", {}), {int(index): tensors for index, tensors in sections.items()}
