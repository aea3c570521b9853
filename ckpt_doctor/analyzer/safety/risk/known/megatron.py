"""What Megatron's args, training state and `.metadata` name."""

from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.known.entry import Known

ENTRIES = (
    Known(
        "an enum of Megatron",
        usage.member,
        """
        megatron.core.enums|megatron.model.enums|megatron.legacy.model.enums|megatron.core.transformer.enums|megatron.enums:
            AttnBackend AttnMaskType AttnType CudaGraphModule CudaGraphScope Fp4Recipe Fp8Recipe
            InferenceCudaGraphScope LayerType ModelType PositionEmbeddingType
        megatron.core.rerun_state_machine: RerunDiagnostic RerunMode RerunState RerunValidationStatus
        megatron.core.dist_checkpointing.validation: StrictHandling
        """,
    ),
    Known(
        "the enum of signals, which Megatron's args hold. Looking one up sends none", usage.member, "signal: Signals"
    ),
    Known(
        "Megatron's record of how a checkpoint was saved",
        usage.filled,
        """
        megatron.core.dist_checkpointing.strategies.torch: MCoreMetadata MCoreSavePlan
        megatron.core.transformer.pipeline_parallel_layer_layout: PipelineParallelLayerLayout
        """,
    ),
)
