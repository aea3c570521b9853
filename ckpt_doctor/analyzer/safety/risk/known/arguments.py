"""Known names in `training_args.bin`: the arguments of Trainer, and of the fine-tuning tools that extend them."""

from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.known.entry import READS_FILES, Known
from ckpt_doctor.pickles.nodes import Global

# The stem of each TRL method's module, and of its classes. Methods move between trl.trainer and trl.experimental.
_TRL_METHODS = {
    **{name.lower(): name for name in ("SFT", "DPO", "GRPO", "RLOO", "KTO", "ORPO", "CPO", "PPO", "BCO", "GKD")},
    **{name.lower(): name for name in ("XPO", "PRM", "GMPO", "GOLD", "SDFT", "SDPO", "Reward", "Distillation")},
    "async_distillation": "AsyncDistillation",
    "async_grpo": "AsyncGRPO",
    "iterative_sft": "IterativeSFT",
    "iw_opd": "IWOPD",
    "nash_md": "NashMD",
    "online_dpo": "OnlineDPO",
    "server_distillation": "ServerDistillation",
}
_TRL = " ".join(
    f"trl.trainer.{stem}_config|trl.experimental.{stem}.{stem}_config: {name}Config"
    for stem, name in _TRL_METHODS.items()
)
# Unsloth writes a subclass of each of TRL's, into a module that it generates at run time.
_UNSLOTH = " ".join(
    f"Unsloth{name}Trainer|unsloth_compiled_cache.Unsloth{name}Trainer: Unsloth{name}Config"
    for name in _TRL_METHODS.values()
)

ENTRIES = (
    Known(
        "the arguments of a Trainer",
        usage.filled,
        f"""
        transformers.training_args: TrainingArguments  transformers.training_args_seq2seq: Seq2SeqTrainingArguments
        {_TRL}
        {_UNSLOTH}
        unsloth.trainer: UnslothTrainingArguments
        sentence_transformers.training_args|sentence_transformers.sentence_transformer.training_args:
            SentenceTransformerTrainingArguments
        sentence_transformers.cross_encoder.training_args: CrossEncoderTrainingArguments
        sentence_transformers.sparse_encoder.training_args: SparseEncoderTrainingArguments
        sentence_transformers.multi_vector_encoder.training_args: MultiVectorEncoderTrainingArguments
        llamafactory.hparams.training_args: TrainingArguments
        swift.trainers.arguments: Seq2SeqTrainingArguments TrainingArguments
        swift.rlhf_trainers.arguments|swift.trainers.rlhf_arguments: CPOConfig DPOConfig GKDConfig GRPOConfig KTOConfig
            ORPOConfig PPOConfig RewardConfig
        axolotl.core.training_args|axolotl.core.trainer_builder: AxolotlCPOConfig AxolotlDPOConfig AxolotlKTOConfig
            AxolotlORPOConfig AxolotlPRMConfig AxolotlRewardConfig AxolotlTrainingArguments
        axolotl.core.trainers.dpo.args: AxolotlDPOConfig
        axolotl.core.trainers.grpo.args: AxolotlAsyncGRPOConfig AxolotlGRPOConfig
        axolotl.core.trainers.ebft.args: AxolotlAsyncEBFTConfig AxolotlEBFTConfig AxolotlStridedEBFTConfig
        """,
        READS_FILES,
    ),
    Known(
        "an enum of a Trainer's settings",
        usage.member,
        """
        trl.trainer.dpo_config: FDivergenceType
        sentence_transformers.training_args|sentence_transformers.base.sampler: BatchSamplers MultiDatasetBatchSamplers
        axolotl.utils.schemas.enums: ChatTemplate CustomSupportedOptimizers RLType RingAttnFunc
        vllm.sampling_params: RequestOutputKind SamplingType
        """,
    ),
    Known(
        "settings that a Trainer's arguments hold",
        usage.filled,
        """
        unsloth.trainer: QGaloreConfig
        vllm.sampling_params: GuidedDecodingParams RepetitionDetectionParams StructuredOutputsParams
        """,
    ),
    Known("vLLM's settings for sampling", usage.rebuilt, "vllm.sampling_params: SamplingParams"),
)


def is_generated(name: Global) -> bool:
    """Whether it is one of Unsloth's classes that no package has, so that no code can import it."""
    module = name.module.removeprefix("unsloth_compiled_cache.")
    methods = _TRL_METHODS.values()
    return any((module, name.name) == (f"Unsloth{each}Trainer", f"Unsloth{each}Config") for each in methods)
