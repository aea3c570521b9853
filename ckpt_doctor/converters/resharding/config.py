"""What the run's DeepSpeed config says about the layout of its files."""

from dataclasses import dataclass

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import CheckpointError, refusal
from ckpt_doctor.core.help import Help, command
from ckpt_doctor.core.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ckpt_doctor.core.values.numbers import as_number
from ckpt_doctor.core.values.tree import Value

ZERO = "zero_optimization"
KEEP_THE_STAGE = Help("leave out --stage, and resume at the saved stage")
_DEFAULT_SUB_GROUP_SIZE = 1_000_000_000
_SPELLINGS_OF_TRUE = ("1", "on", "t", "true", "y", "yes")


def cannot_reshard(path: str, reason: str, help: str = "") -> CheckpointError:
    """The refusal of a healthy save. By default it offers the weights, which need no optimizer."""
    weights = command("convert", path, "--to", "safetensors")
    return refusal(Code.UNSUPPORTED_LAYOUT, path, reason, help or Help("resume as saved, or take the weights", weights))


@dataclass(frozen=True, repr=False)
class Config:
    """`saved` is the file's `ds_config`. Up to DeepSpeed 0.16 it is a mere path if the script passed one."""

    saved: Value

    @property
    def is_known(self) -> bool:
        return isinstance(self.saved, dict)

    def get(self, *keys: str) -> Value:
        """The value at a path of keys, or None."""
        value = self.saved
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def is_on(self, *keys: str) -> bool:
        """Whether a switch is on, in any spelling that DeepSpeed takes."""
        value = self.get(*keys)
        if isinstance(value, str):
            return value.lower() in _SPELLINGS_OF_TRUE
        return isinstance(value, (int, float)) and value == 1

    @property
    def training_dtype(self) -> DType | None:
        if not self.is_known:
            return None
        if self.is_on("fp16", "enabled"):
            return FLOAT16
        return BFLOAT16 if self.is_on("bf16", "enabled") or self.is_on("bfloat16", "enabled") else FLOAT32

    @property
    def sub_group_size(self) -> float:
        size = as_number(self.get(ZERO, "sub_group_size"))
        return _DEFAULT_SUB_GROUP_SIZE if size is None else size

    def offloads(self, what: str) -> bool:
        """Whether the `optimizer` or each `param` leaves the GPU."""
        older_switch = "cpu_offload" if what == "optimizer" else "cpu_offload_param"
        return self.get(ZERO, f"offload_{what}", "device") in ("cpu", "nvme") or self.is_on(ZERO, older_switch)

    def picks_bf16_optimizer(self, stage: int) -> bool:
        """Whether DeepSpeed would use `BF16_Optimizer` in place of ZeRO's own at this stage."""
        sums_in_fp32 = self.get("data_types", "grad_accum_dtype") in ("fp32", "float32", "float", "torch.float32")
        return stage == 1 and self.training_dtype == BFLOAT16 and sums_in_fp32 and not self.offloads("optimizer")

    def changed(self, stage: int, settings: dict[str, int | None]) -> Value:
        """The config of the resumed run. A setting of None is taken out."""
        if not self.is_known:
            return self.saved
        changed = self.saved | settings
        for key, value in settings.items():
            if value is None:
                del changed[key]
        zero = self.get(ZERO)
        changed[ZERO] = (zero if isinstance(zero, dict) else {}) | {"stage": stage}
        return changed
