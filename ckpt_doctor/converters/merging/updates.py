"""Which of the base's weights each LoRA layer changes, and by which formula."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from ckpt_doctor.converters.merging.formulas import LowRank, Sum
from ckpt_doctor.converters.merging.parts import Lora
from ckpt_doctor.converters.merging.settings import USE_PEFT, LoraSettings
from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.tensors.computed import Formula
from ckpt_doctor.core.tensors.operations import permute, reshape
from ckpt_doctor.core.tensors.recipes import Tensor

RIGHT_BASE = "give --merge-into the model that the adapter was trained on"
_CONV1D_NAMES = (".c_fc.weight", ".c_proj.weight")


class _Target(NamedTuple):
    weight: str
    known_as: str
    """The name that PEFT holds against `alpha_pattern`: a module's, or that of a targeted parameter."""


class Updates:
    """Finds the formulas for LoRA layers, given the weights that those were trained on."""

    def __init__(self, weights: Mapping[str, Tensor], settings: LoraSettings, prefix: str, path: str) -> None:
        """`prefix` is what the base's names have in front of the adapter's. `path` is the adapter, for messages."""
        self._weights, self._settings, self._prefix, self._path = weights, settings, prefix, path
        self._conv1d_parents = {_parent(_parent(name)) for name in weights if self._is_plainly_conv1d(name)}
        self._parameters: dict[str, list[str]] = {}
        for name in weights:
            if settings.targets_parameter(name):
                self._parameters.setdefault(_parent(name), []).append(name)

    def finds(self, lora: Lora) -> bool:
        """Whether the base has a weight of the layer's name."""
        return bool(self._targets(lora))

    def formulas(self, loras: Sequence[Lora]) -> dict[str, Formula]:
        """The formula of each weight that changes. Refuses a layer that does not fit its weight."""
        placed = [(lora, self._target(lora)) for lora in loras]
        # Square experts do not show which way round they are held, but the model's other experts do.
        expert_ways = set()
        for lora, target in placed:
            if self._is_experts(lora, target) and len(ways := self._ways(lora, target)) == 1:
                expert_ways.update(ways)
        formulas: dict[str, Formula] = {}
        for lora, target in placed:
            if target.weight in formulas:
                raise self._mismatch(f"it has two LoRA layers for {target.weight}")
            formula = self._low_rank(lora, target, self._is_transposed(lora, target, expert_ways))
            formulas[target.weight] = formula
            if lora.bias is not None:
                bias = target.weight.removesuffix("weight") + "bias"
                if bias not in self._weights or self._weights[bias].shape != lora.bias.shape:
                    raise self._mismatch(f"{lora.module}.lora_B has a bias, and the base has none to add it to")
                formulas[bias] = Sum(self._weights[bias], lora.bias, formula.scale)
        return formulas

    def _targets(self, lora: Lora) -> list[_Target]:
        module = self._prefix + lora.module
        if module in self._parameters:
            return [_Target(name, name.removeprefix(self._prefix)) for name in self._parameters[module]]
        # MultiheadAttention has the second.
        names = (f"{module}.weight", f"{module}.in_proj_weight")
        return [_Target(name, lora.module) for name in names if name in self._weights]

    def _target(self, lora: Lora) -> _Target:
        """The weight that a layer belongs to. Only shapes tell which parameter of a module that is."""
        targets = self._targets(lora)
        fitting = [target for target in targets if self._ways(lora, target)]
        if len(fitting) > 1:
            message = f"a LoRA layer of {lora.module} fits both {fitting[0].weight} and {fitting[1].weight}"
            raise refusal(Code.UNSUPPORTED_ADAPTER, self._path, message, USE_PEFT)
        if not fitting:
            name = targets[0].weight
            factors = f"{list(lora.down.shape)} and {list(lora.up.shape)}"
            shape = list(self._weights[name].shape)
            raise self._mismatch(f"{name} has shape {shape}, which LoRA factors of {factors} do not fit")
        return fitting[0]

    def _is_experts(self, lora: Lora, target: _Target) -> bool:
        return len(self._weights[target.weight].shape) == 3 and len(lora.down.shape) == 2

    def _ways(self, lora: Lora, target: _Target) -> set[bool]:
        """In which ways the factors fit a weight: False for outputs by inputs, and True for the transpose."""
        shape, down, up = self._weights[target.weight].shape, lora.down.shape, lora.up.shape
        if len(down) < 2 or len(up) != len(down) or 0 in (*down, *up, *shape):
            return set()
        if prod(up[1:]) != down[0]:
            return set()
        if self._is_experts(lora, target):
            if down[0] % shape[0]:
                return set()
            shape = shape[1:]
        ways = set()
        if shape == (up[0], *down[1:]) and not lora.is_embedding:
            ways.add(False)
        if shape == (*down[1:], up[0]) and len(shape) == 2:
            ways.add(True)
        return ways

    def _is_transposed(self, lora: Lora, target: _Target, expert_ways: set[bool]) -> bool:
        ways = self._ways(lora, target)
        if len(ways) > 1 and self._is_experts(lora, target):
            ways = expert_ways
        elif len(ways) > 1:
            return self._is_conv1d(target.weight)
        if len(ways) != 1:
            message = f"the experts in {target.weight} are square, so nothing shows which way round they are held"
            raise refusal(Code.UNSUPPORTED_ADAPTER, self._path, message, USE_PEFT)
        return True in ways

    def _is_conv1d(self, name: str) -> bool:
        """Whether a square weight is held as inputs by outputs, as in GPT-2.

        PEFT goes by each layer's class, and leaves in `fan_in_fan_out` only its answer for the last layer. So the
        layers beside this one are asked first. Where they are all square too, GPT-2's names tell.
        """
        if f"{_parent(name)}.bias" not in self._weights:
            return False
        if self._conv1d_parents:
            return _parent(_parent(name)) in self._conv1d_parents or name.endswith(_CONV1D_NAMES)
        return self._settings.fan_in_fan_out

    def _is_plainly_conv1d(self, name: str) -> bool:
        shape, bias = self._weights[name].shape, self._weights.get(f"{_parent(name)}.bias")
        if bias is None or len(shape) != 2 or not name.endswith(".weight"):
            return False
        return shape[0] != shape[1] and bias.shape == shape[1:]

    def _low_rank(self, lora: Lora, target: _Target, is_transposed: bool) -> LowRank:
        weight = self._weights[target.weight]
        count = weight.shape[0] if self._is_experts(lora, target) else 1
        rank, outputs = lora.down.shape[0] // count, lora.up.shape[0]
        if self._settings.rank not in (None, rank):
            message = f"{lora.module} has rank {rank}, and the adapter's config says {self._settings.rank}"
            raise refusal(Code.MODEL_MISMATCH, self._path, message, "use the config that was saved with the adapter")
        if lora.magnitude is not None and (count > 1 or lora.magnitude.numel != outputs):
            raise self._mismatch(f"the lora_magnitude_vector of {lora.module} does not fit its {outputs} outputs")
        # PEFT lays the experts out one after another in A, and interleaves them in B.
        left = permute(reshape(lora.up, (outputs, rank, count)), (2, 0, 1))
        right = reshape(lora.down, (count, rank, -1))
        if is_transposed:
            left, right = permute(right, (0, 2, 1)), permute(left, (0, 2, 1))
        matrices = reshape(weight, (count, left.shape[1], right.shape[2]))
        scale = self._settings.scale(target.known_as, rank)
        if lora.magnitude is None:
            return LowRank(matrices, left, right, scale)
        return LowRank(matrices, left, right, scale, reshape(lora.magnitude, (outputs,)), is_transposed)

    def _mismatch(self, message: str) -> CheckpointError:
        return refusal(Code.MODEL_MISMATCH, self._path, message, RIGHT_BASE)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
