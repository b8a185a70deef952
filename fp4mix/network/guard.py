"""Hold a streamed layer to its own forward pass, with its real weights, before anything relies on it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4mix.network.deferred import overriding
from fp4mix.network.forward import LayerPass
from fp4mix.network.layers import Layer, copy_shared
from fp4mix.network.layout import POSITIONS, SAMPLES
from fp4mix.network.loader import Loader
from fp4mix.network.pool import ActivationPool
from fp4mix.network.runner import Runner, refusing
from fp4mix.network.skeleton import HELD_EXPERTS
from fp4mix.network.stream import Batch, Stream, make_batches
from fp4mix.network.trace import RoutedStep, first_tensor, snapshot, watching
from fp4mix.network.values import Stored

# Of a tensor's norm. F32's noise is a hundredth of this.
_TOLERANCE = 1e-3
_SHARES = "weighting of the experts"


def guard(runner: Runner, loader: Loader, index: int) -> dict[str, float]:
    """Returns the factors by which kept outputs, by their names in the state, are added to "hidden"."""
    layer = replace(runner.layer(loader, index), enter=partial(runner.enter, index, lambda key: runner.noise))
    with refusing(runner.model, partial(runner.label, index)):
        expected, gains = _own_pass(layer)
        for what, rows in _streamed_pass(layer).items():
            wanted = expected[what].reshape(rows.shape)
            if what == _SHARES:
                # A near tie may send a token to another expert.
                agrees = bool(rows.isclose(wanted, _TOLERANCE).float().mean() > 0.9)
            else:
                agrees = _is_close(rows, wanted)
            # Overflow is refused later, where its cause has a name.
            if wanted.square().sum().isfinite() and not agrees:
                raise ValueError(f"run in steps, it gives another {what} than its own forward pass does")
    return gains


def _is_close(found: Tensor, wanted: Tensor) -> bool:
    return bool((found - wanted).norm() <= _TOLERANCE * wanted.norm())


def _outputs(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    own = (key for key, rows in state.items() if key.startswith("hidden") and rows.is_floating_point())
    return {key.replace("hidden", "output"): state[key] for key in own}


def _routing(like: Tensor) -> tuple[Tensor, Tensor]:
    """Both passes route by this, so that few experts are read and no near tie parts them."""
    places = torch.arange(like.numel(), device=like.device).view(like.shape)
    return places // 3 % HELD_EXPERTS, (1 + places % 5) / 5


def _own_pass(layer: Layer) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Every matrix's output is made a leaf, so a gradient shows which of them are simply added up."""
    trace, leaves, expected = layer.trace, {}, {}
    names = {
        layer.skeleton.key(step.linear): step.output.key
        for step in layer.steps
        if step.linear and step.output
    }

    def leaf(name: str, rows: Tensor) -> Tensor:
        leaves[name] = rows.detach().requires_grad_()
        return leaves[name].clone()

    class Whole(Stored):
        def multiply(self, key: str, inputs: Tensor) -> Tensor:
            outputs = inputs.detach() @ self.tensor(key).T
            return leaf(names[key], outputs) if key in names else outputs

    def route(forward: Any, *args: Any, **kwargs: Any) -> Tensor:
        inputs, chosen, shares, *_ = *args, *kwargs.values()
        expected[_SHARES] = shares.sort().values
        return leaf("routed", forward(inputs.detach(), *_routing(chosen)))

    values, state = Whole(layer.skeleton, layer.loader, layer.multiply), dict(trace.probe)
    routed = {s.entry: partial(route, s.entry.forward) for s in layer.steps if isinstance(s, RoutedStep)}
    rest = trace.arguments.store(snapshot(trace.probe_arguments), state)
    with torch.enable_grad(), layer.skeleton.filled(lambda key: values), overriding(routed):
        state["hidden"] = leaf("hidden", state["hidden"])
        args, kwargs = trace.arguments.restore(state, rest)
        with watching([step.linear or step.entry for step in layer.steps]) as calls:
            trace.output.store(trace.module(*args, **copy_shared(kwargs)), state)
        output, given = state["hidden"], {call.module: first_tensor(call.inputs) for call in calls}
        direction = torch.arange(output.numel(), device=output.device).sin()
        # The zero keeps a gradient possible in a layer whose output has no path from any leaf.
        slopes = torch.autograd.grad(
            output.flatten() @ direction + 0 * leaves["hidden"].sum(),
            list(leaves.values()),
            allow_unused=True,
        )
    gains: dict[str, float] = {}
    for name, slope in zip(leaves, slopes, strict=True):
        if slope is not None and slope.numel() == len(direction):
            gain = float(slope.flatten() @ direction / direction.square().sum())
            gains |= {name: gain} if gain and _is_close(slope.flatten(), gain * direction) else {}
    expected |= {f"input of {step.weights[0].name}": given[step.linear or step.entry] for step in layer.steps}
    expected |= _outputs(state) | {"sum of the experts": leaves.get("routed", output)}
    # Without the residual stream's own path, there is nothing that the others could be added to.
    return expected, gains if "hidden" in gains else {}


def _streamed_pass(layer: Layer) -> dict[str, Tensor]:
    """Each sample is a batch of its own, so that what depends on the tokens cannot pass for a constant."""

    def begin(batch: Batch, state: Any) -> None:
        state.update({key: rows[batch.first_sample, None] for key, rows in layer.trace.probe.items()})

    def read(key: str) -> Tensor:
        return torch.cat(list(stream.rows(key)))

    pool = ActivationPool(layer.loader.device, 1 << 40, Path())
    stream, found = Stream(make_batches([POSITIONS] * SAMPLES, POSITIONS), pool), {}
    stream.advance(begin)
    passing = LayerPass(stream, layer)
    for place, step in enumerate(layer.steps):
        passing.run_to(place)
        found[f"input of {step.weights[0].name}"] = read("input")
        if isinstance(step, RoutedStep):
            found[_SHARES] = read("shares").sort().values
            for key, rows in zip(("chosen", "shares"), _routing(read("chosen")), strict=True):
                stream.arrays[key].write(0, rows)
            passing.run_experts(place)
            found["sum of the experts"] = read("routed")
    passing.finish()
    return found | _outputs({key: read(key) for key in stream.arrays})
