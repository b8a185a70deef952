"""Watch a layer run once, and learn where it can be cut: at the input of each group of matrices."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fp4mix.models.weights import Weight
from fp4mix.network.adapters import is_experts, is_linear
from fp4mix.network.deferred import Deferred, overriding
from fp4mix.network.layout import POSITIONS, SAMPLES, Layout
from fp4mix.network.skeleton import Skeleton
from fp4mix.network.values import Multiply


@dataclass
class Step:
    """Matrices that take one input, which the state holds as "input" while the layer stands before them."""

    weights: list[Weight]
    # The first module to be given that input.
    entry: nn.Module
    # The linear layer, and the outermost module with the same output, which is kept and not made again.
    linear: nn.Module | None = None
    branch: nn.Module | None = None
    output: Layout | None = None
    # The norm that prepares the branch's input, and so has nothing to do once the branch is finished.
    feeder: nn.Module | None = None


@dataclass(frozen=True)
class Expert:
    # The gate, if there is one, and the up projection.
    ups: tuple[Weight, ...]
    down: Weight

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (*self.ups, self.down)


@dataclass
class RoutedStep(Step):
    """The routed experts, which the caller reads a few at a time.

    The state has "chosen" (the experts of each token) and "shares" (their weights) too, and the caller leaves
    the weighted sum of the outputs in "routed".
    """

    experts: Sequence[Expert] = ()

    def run_expert(self, number: int, inputs: Tensor, multiply: Multiply) -> tuple[Tensor, Tensor]:
        """The inputs of the expert's `down`, and its outputs before the router weights them."""
        expert = self.experts[number]
        module: Any = self.entry
        outputs = torch.cat([multiply(up, inputs) for up in expert.ups], dim=-1)
        inner = (module._apply_gate if module.has_gate else module.act_fn)(outputs)
        return inner, multiply(expert.down, inner)


@dataclass(eq=False)
class Call:
    module: nn.Module
    inputs: Any
    # The calls that it is part of, from the outermost to itself.
    within: list[Call] = field(default_factory=list, repr=False)
    output: Any = None
    # Whether anything has written into the output since.
    is_overwritten: Callable[[], bool] = bool


def snapshot(value: Any) -> Any:
    return tree_map_only(Tensor, lambda each: each if isinstance(each, Deferred) else each.clone(), value)


def overwriting(value: Any) -> Callable[[], bool]:
    """Tells later whether any of these tensors has been changed in place."""
    tensors = (leaf for leaf in tree_leaves(value) if type(leaf) is Tensor and not leaf.is_inference())
    versions = [(leaf, leaf._version) for leaf in tensors]
    return lambda: any(leaf._version != version for leaf, version in versions)


def first_tensor(value: Any) -> Tensor:
    return next((leaf for leaf in tree_leaves(value) if type(leaf) is Tensor), torch.empty(0))


@contextmanager
def watching(modules: Sequence[nn.Module]) -> Iterator[list[Call]]:
    """The calls of these modules, in the order in which they begin."""
    calls: list[Call] = []
    open_calls: list[Call] = []

    def watch(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls.append(call := Call(module, snapshot((args, kwargs))))
        open_calls.append(call)
        call.within = list(open_calls)
        output = forward(*args, **kwargs)
        call.output, call.is_overwritten = snapshot(output), overwriting(output)
        open_calls.pop()
        return output

    with overriding({module: partial(watch, module, module.forward) for module in modules}):
        yield calls


def _same(one: Any, other: Any) -> bool:
    return torch.equal(first_tensor(one).flatten(), first_tensor(other).flatten())


def find_steps(skeleton: Skeleton, index: int, calls: Sequence[Call]) -> list[Step]:
    """`calls` are those of the modules inside the layer."""
    counts, own = Counter(call.module for call in calls), skeleton.model.layers[index]
    steps: list[tuple[Step, Call]] = []
    for call in calls:
        if is_experts(call.module):
            steps.append((_routed(skeleton, own, call), call))
        weights = skeleton.matrices(skeleton.key(call.module)) if is_linear(call.module) else []
        if foreign := next((weight for weight in weights if weight.layer != index), None):
            raise ValueError(f"it shares {foreign.name} with another layer")
        leading = [size for size in first_tensor(call.inputs).shape[:-1] if size > 1]
        if (
            not weights
            or counts[call.module] > 1
            or leading not in ([SAMPLES, POSITIONS], [SAMPLES * POSITIONS])
        ):
            continue
        alike = (step for step, first in steps if type(step) is Step and _same(first.inputs, call.inputs))
        if step := next(alike, None):
            step.weights += [weight for weight in weights if weight not in step.weights]
            step.linear = step.branch = step.output = None
            continue
        begun = {id(each) for _, earlier in steps for each in earlier.within}
        entry = next(
            each for each in call.within if id(each) not in begun and _same(each.inputs, call.inputs)
        )
        step = Step(weights, entry.module)
        if [weight.rows for weight in weights] == [skeleton.model.width]:
            branch = next(each for each in call.within if _same(each.output, call.output))
            step.linear, step.branch = call.module, branch.module
            step.output = Layout(branch.output, f"branch{len(steps)}")
            step.feeder = _feeder(calls, branch)
        steps.append((step, call))
    if sum(isinstance(step, RoutedStep) for step, _ in steps) > 1:
        raise ValueError("it routes tokens to experts more than once")
    # vLLM joins some matrices that transformers never runs to others, so they have the same input there.
    run = {weight.name for step, _ in steps for weight in step.weights}
    idle = [weight for weight in own if not (weight.protected or weight.name in run)]
    for step, _ in steps:
        step.weights += [weight for weight in idle if weight.fused in {each.fused for each in step.weights}]
    return [step for step, _ in steps]


def _feeder(calls: Sequence[Call], branch: Call) -> nn.Module | None:
    others = [call for call in calls if branch not in call.within]
    if any(_same(call.inputs, branch.inputs) for call in others):
        return None
    times = Counter(call.module for call in calls)
    norms = (call for call in others if "Norm" in type(call.module).__name__ and times[call.module] == 1)
    return next((call.module for call in norms if _same(call.output, branch.inputs)), None)


def _routed(skeleton: Skeleton, weights: Sequence[Weight], call: Call) -> RoutedStep:
    if not tree_leaves(call.inputs)[1].numel():
        raise ValueError("num_experts_per_tok is 0")
    by_number: dict[int, list[Weight]] = defaultdict(list)
    for weight in weights:
        if weight.expert is not None and len(weight.shape) == 2:
            by_number[weight.expert].append(weight)
    count, experts = skeleton.experts[skeleton.key(call.module, "down_proj")], []
    if not by_number:
        raise ValueError("its experts are stored in a layout that fp4mix cannot take apart")
    if len(by_number) != count:
        raise ValueError(f"transformers gives its tokens {count} experts, and fp4mix finds {len(by_number)}")
    for number in range(count):
        # By name the gate comes first, as gate_proj or as w1.
        ups = sorted((each for each in by_number[number] if each.split == "rows"), key=lambda up: up.name)
        downs = [each for each in by_number[number] if each.split == "columns"]
        if not ups or len(downs) != 1 or any(up.shape != downs[0].shape[::-1] for up in ups):
            raise ValueError(f"the matrices of expert {number} are missing, or in a layout that fp4mix lacks")
        experts.append(Expert(tuple(ups), downs[0]))
    return RoutedStep([weight for each in experts for weight in each.weights], call.module, experts=experts)
