"""Sharing one micro-batch among ranks, where that provably leaves its gradient as it was.

It does for Transformers' own models whose loss is one sum or mean of a term for each label. Which of the
two it is, and over how many labels, is read from the graph that autograd has built for each piece.
"""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Mapping

import torch
from transformers import Trainer

from muster_runtime.trainers.dealing import Share
from muster_runtime.trainers.huggingface.support import is_from_transformers, is_overridden
from muster_runtime.trainers.overrides import overridden

HEADS = (
    "ForCausalLM",
    "ForConditionalGeneration",
    "ForImageClassification",
    "ForMaskedLM",
    "ForMultipleChoice",
    "ForSequenceClassification",
    "ForTokenClassification",
    "LMHeadModel",
)
SCALINGS = ("MulBackward", "DivBackward", "ToCopyBackward")
MEAN, SUM = 1, 2  # PyTorch's reductions


def may_split(trainer: Trainer) -> bool:
    """What can be told before a step has run. `LossWatcher` checks the rest."""
    args, model = trainer.args, _core_of(trainer.model)
    return (
        is_from_transformers(type(model))
        and type(model).__name__.endswith(HEADS)
        and trainer.label_smoother is None
        and trainer.compute_loss_func is None
        and not is_overridden(trainer, "training_step")
        and not args.torch_compile
        and not args.use_liger_kernel
    )


def piece_of(batch: Any, share: Share) -> Any:
    """The share's rows, or None if it has none. A batch that is not made of rows goes whole to one rank."""
    if share.pieces == 1:
        return batch
    if not is_made_of_rows(batch):
        return batch if share.piece == 0 else None
    rows = share.rows(len(batch["labels"]))
    return {name: value[rows] for name, value in batch.items()} if rows.start < rows.stop else None


def is_made_of_rows(batch: Any) -> bool:
    if not isinstance(batch, Mapping) or "labels" not in batch:
        return False
    tensors = all(isinstance(value, torch.Tensor) and value.dim() > 0 for value in batch.values())
    return tensors and len({len(value) for value in batch.values()}) == 1


class LossWatcher:
    """After `compute_loss`, `labels` is how many labels the loss is a mean over, unless `is_sum`.

    It is None if the loss is anything else, or is not simply the model's own for the inputs given.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.is_sum = False
        self.labels: float | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        compute_loss = self._trainer.compute_loss

        def watched(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            calls: list[tuple[Mapping[str, Any], Any]] = []
            given = [*inputs.values()] if isinstance(inputs, Mapping) else []
            hook = model.register_forward_hook(
                lambda _, __, keywords, output: calls.append((keywords, output)), with_kwargs=True
            )
            with hook:
                loss = compute_loss(model, inputs, *args, **kwargs)
            self.is_sum, self.labels = False, None
            if len(calls) == 1 and _is_own_loss(loss, given, *calls[0]):
                self._read(loss, counted=calls[0][0].get("num_items_in_batch") is not None)
            return loss

        with overridden(self._trainer, compute_loss=watched):
            yield

    def _read(self, loss: torch.Tensor, counted: bool) -> None:
        node: Any = loss.grad_fn
        while node and _only_passes_on(node):
            node = node.next_functions[0][0]
        reduction = getattr(node, "_saved_reduction", None)
        if reduction == SUM and counted and node.name() == "NllLossBackward0":
            self.is_sum, self.labels = True, 0
        elif reduction == MEAN and node.name() == "NllLossBackward0":
            self.labels = node._saved_total_weight.item()
        elif reduction == MEAN and node.name().startswith(("MseLoss", "BinaryCrossEntropyWithLogits")):
            self.labels = node._saved_self.numel()


def _only_passes_on(node: Any) -> bool:
    """Whether it is its first input, times a constant. DistributedDataParallel's sink has the loss first."""
    constant = not any(function for function, _ in node.next_functions[1:])
    return bool(node.name().startswith("_DDPSink") or (node.name().startswith(SCALINGS) and constant))


def _is_own_loss(loss: Any, given: list[Any], keywords: Mapping[str, Any], output: Any) -> bool:
    own = output.get("loss") if isinstance(output, Mapping) else next(iter(output), None)
    tensors = [value for name, value in keywords.items() if name != "num_items_in_batch"]
    unchanged = all(any(value is each for each in given) for value in tensors if torch.is_tensor(value))
    return loss is own and "labels" in keywords and unchanged


def _core_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model
