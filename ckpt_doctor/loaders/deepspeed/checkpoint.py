"""What the DeepSpeed loader returns."""

from dataclasses import dataclass, field, replace

from ckpt_doctor.core.findings import Finding
from ckpt_doctor.core.tensors import Tensor
from ckpt_doctor.core.text import command
from ckpt_doctor.loaders.checkpoint import Checkpoint
from ckpt_doctor.loaders.deepspeed.records import OptimizerStates


@dataclass(eq=False, repr=False)
class ZeroCheckpoint(Checkpoint):
    """Also keeps the evidence by which the analyzer tells whether the ranks belong together."""

    stage: int = 0
    ranks: list[OptimizerStates] = field(default_factory=list)
    optimizer_steps: int | None = None
    masters_and_copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def offering_copy(self, finding: Finding) -> Finding:
        """Before stage 3, the model file has every weight in 16 bits."""
        if self.stage == 3:
            return finding
        cure = command("convert", self.path, "--to", "safetensors", "--weights", "module")
        return replace(finding, help=f"{finding.help.partition(': ')[0]}; or take the 16-bit copy: {cure}")
