"""Runs Lightning's loops at another size as they ran at the first: the same batches, hooks and steps."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator

import torch
from torch.nn.parallel import DistributedDataParallel

from muster_runtime.trainers.lightning.loaders import DealtLoader, Recipe, Seat
from muster_runtime.trainers.lightning.metrics import uncompiled
from muster_runtime.trainers.overrides import overridden


class Resized:
    def __init__(self, trainer: Any, overrides: ExitStack, first_size: int) -> None:
        self._trainer = trainer
        self._seat = Seat(first_size, trainer.world_size, trainer.global_rank)
        self._result: Any = None
        self._for_another = False  # the batch in hand is not that of the first rank which this one stands for
        self._weightless = False
        epochs = trainer.fit_loop.epoch_loop
        optimization, validation = epochs.automatic_optimization, epochs.val_loop
        for override in (
            overridden(optimization, _make_closure=partial(self._make_closure, optimization._make_closure)),
            overridden(validation, _evaluation_step=partial(self._validate, validation._evaluation_step)),
            *(
                overridden(results, log=uncompiled(partial(self._log, results.log)))
                for results in (epochs._results, validation._results)
            ),
        ):
            overrides.enter_context(override)
        if trainer.world_size == 1 and not hasattr(trainer.strategy, "is_distributed"):
            trainer.strategy.is_distributed = True  # or `log` would not say which values were to be synced
            overrides.callback(delattr, trainer.strategy, "is_distributed")

    def deal(self, loader: Any, recipe: Recipe, *, training: bool) -> DealtLoader:
        """Extra ranks share out the training batches. They repeat the validation, so that a metric that is
        not synced has the value that it would have had, and the same on those that stand for one rank."""
        stride = self._seat.stride if training else 1
        return DealtLoader(loader, recipe, self._seat, stride, self._trainer.strategy.broadcast)

    def _make_closure(self, make: Callable[..., Any], kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        closure = make(kwargs, optimizer, batch_idx)
        closure.closure = partial(self._train, make, kwargs, optimizer, batch_idx)
        return closure

    def _train(self, make: Callable[..., Any], kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        """The forward and backward passes that this rank owes for one of Lightning's batches."""
        trainer, seat = self._trainer, self._seat
        if batch_idx % seat.stride:
            return self._result
        in_step = trainer.accumulate_grad_batches
        step_end = min(batch_idx - batch_idx % in_step + in_step, trainer.num_training_batches)
        number = batch_idx + seat.offset
        self._weightless = number >= step_end
        # Gradients are averaged over the ranks that there are now.
        weight = 0 if self._weightless else seat.size / seat.first_size
        others = trainer.fit_loop._combined_loader.flattened[0].others
        for turn in range(len(others) + 1):
            own = turn == len(others)
            arguments = kwargs.copy()
            if not own:
                arguments["batch"] = self._take_in(others[turn])
            if "batch_idx" in arguments:
                arguments["batch_idx"] = min(number, step_end - 1)
            trainer._results.batch, trainer._results.batch_size = arguments["batch"], None
            closure = make(arguments, optimizer, batch_idx)
            closure._backward_fn = partial(_weighted, closure._backward_fn, weight)
            if turn:
                closure._zero_grad_fn = None
            with self._turn(own=own, sync=own and batch_idx + seat.stride >= step_end):
                self._result = closure.closure()
        self._weightless = False
        return self._result

    def _take_in(self, batch: Any) -> Any:
        trainer = self._trainer
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        return trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    @contextmanager
    def _turn(self, *, own: bool, sync: bool) -> Iterator[None]:
        model = self._trainer.model
        with ExitStack() as stack:
            if isinstance(model, DistributedDataParallel):
                stack.enter_context(overridden(model, require_backward_grad_sync=sync))
            if not own:
                # A model keeps only rank 0's buffers, such as batch normalisation's statistics.
                for module in model.modules():
                    stack.callback(module._buffers.update, dict(module._buffers))
                    module._buffers.update(
                        {name: each.clone() for name, each in module.named_buffers("", False)}
                    )
            self._for_another = not own
            yield
            self._for_another = False

    def _validate(
        self, step: Callable[..., None], batch: Any, batch_idx: int, loader: int, *rest: Any
    ) -> None:
        step(batch, batch_idx, loader, *rest)
        dealt = self._trainer.fit_loop.epoch_loop.val_loop._combined_loader.flattened[loader]
        self._for_another = True
        for other in dealt.others:
            step(other, batch_idx, loader, *rest)
        self._for_another = False

    def _log(self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        if isinstance(value, torch.Tensor):
            synced = options["sync_dist"]
            if self._for_another and not synced:
                return
            repeated = self._seat.offset > 0 and synced and not self._trainer.training
            if (self._weightless or repeated) and options["reduce_fx"] in ("sum", sum, torch.sum):
                value = value * 0
            if self._weightless:
                options["batch_size"] = 0
        log(hook, name, value, **options)
        metric = self._trainer._results.get(f"{hook}.{name}")
        if self._seat.stride > 1 and hasattr(metric, "cumulated_batch_size"):
            # The ranks' counts now differ, and Lightning would round their mean down to a whole number.
            metric.cumulated_batch_size = metric.cumulated_batch_size.to(torch.get_default_dtype())


def _weighted(backward: Callable[[Any], None], weight: float, loss: Any) -> None:
    backward(loss * weight)
