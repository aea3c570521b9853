"""Known names of the libraries that train models."""

from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.known.entry import READS_FILES, Known
from ckpt_doctor.pickles.nodes import Global

# transformers has hundreds, all pickled alike. See `is_model_config`.
MODEL_CONFIG = Known("the configuration of a transformers model", usage.filled, "", "may download a configuration")

ENTRIES = (
    Known(
        "DeepSpeed's optimizer state",
        usage.filled,
        """
        deepspeed.runtime.fp16.loss_scaler: DynamicLossScaler LossScaleConfig LossScaler LossScalerBase
        deepspeed.utils.tensor_fragment: fragment_address
        """,
    ),
    Known(
        "an enum of DeepSpeed",
        usage.member,
        """
        deepspeed.runtime.zero.config: ZeroStageEnum  deepspeed.runtime.fp16.loss_scaler: LossScaleProfile
        deepspeed.runtime.zero.offload_config: OffloadDeviceEnum OffloadStateTypeEnum
        deepspeed.runtime.zero.partition_parameters: ZeroParamStatus ZeroParamType
        """,
    ),
    Known(
        "the DeepSpeed settings of a Trainer",
        usage.filled,
        """
        transformers.integrations.deepspeed|transformers.deepspeed: HfDeepSpeedConfig HfTrainerDeepSpeedConfig
        accelerate.utils.deepspeed: HfDeepSpeedConfig  accelerate.utils.dataclasses: DeepSpeedPlugin
        """,
        READS_FILES,
    ),
    Known(
        "accelerate's view of the processes",
        usage.filled,
        "accelerate.state: AcceleratorState PartialState",
        "opens network connections",
    ),
    Known(
        "settings of transformers or accelerate",
        usage.filled,
        """
        transformers.trainer_pt_utils: AcceleratorConfig  transformers.trainer_callback: TrainerControl TrainerState
        transformers.generation.configuration_utils: CompileConfig GenerationConfig
        accelerate.parallelism_config: ParallelismConfig
        accelerate.utils.dataclasses: AutocastKwargs DataLoaderConfiguration DeepSpeedSequenceParallelConfig
            DistributedDataParallelKwargs FullyShardedDataParallelPlugin GradScalerKwargs GradientAccumulationPlugin
            InitProcessGroupKwargs ProjectConfiguration TorchContextParallelConfig TorchDynamoPlugin
            TorchTensorParallelConfig
        """,
    ),
    Known(
        "an enum of a Trainer's settings",
        usage.member,
        """
        transformers.trainer_utils: EvaluationStrategy FSDPOption HPSearchBackend HubStrategy IntervalStrategy
            SaveStrategy SchedulerType ShardedDDPOption
        transformers.training_args: OptimizerNames ParallelMode  transformers.debug_utils: DebugOption
        accelerate.utils.dataclasses: ComputeEnvironment DDPCommunicationHookType DistributedType DynamoBackend
            FP8BackendType LoggerType PrecisionType RNGType SageMakerDistributedType
        peft.utils.peft_types: PeftType TaskType
        """,
    ),
    Known(
        "a learning rate schedule of transformers",
        usage.mentioned,
        """
        transformers.optimization: _get_constant_lambda _get_constant_schedule_with_warmup_lr_lambda
            _get_cosine_schedule_with_warmup_lr_lambda _get_cosine_with_hard_restarts_schedule_with_warmup_lr_lambda
            _get_cosine_with_min_lr_schedule_with_warmup_lr_rate_lambda _get_inverse_sqrt_schedule_lr_lambda
            _get_linear_schedule_with_warmup_lr_lambda _get_polynomial_decay_schedule_with_warmup_lr_lambda
            _get_wsd_scheduler_lambda
        """,
    ),
    Known(
        "the settings of a PEFT adapter",
        usage.filled,
        """
        peft.config: PeftConfig PromptLearningConfig  peft.tuners.lora: LoraConfig
        peft.tuners.lora.config: EvaConfig LoftQConfig LoraConfig LoraRuntimeConfig
        peft.tuners.adalora.config: AdaLoraConfig  peft.tuners.ia3.config: IA3Config
        peft.tuners.loha.config: LoHaConfig  peft.tuners.lokr.config: LoKrConfig  peft.tuners.oft.config: OFTConfig
        peft.tuners.prefix_tuning.config: PrefixTuningConfig  peft.tuners.p_tuning.config: PromptEncoderConfig
        peft.tuners.prompt_tuning.config: PromptTuningConfig  peft.tuners.vera.config: VeraConfig
        """,
    ),
    Known(
        "a dict whose keys are attributes",
        usage.filled_mapping,
        """
        lightning.fabric.utilities.data|lightning_fabric.utilities.data: AttributeDict
        lightning.pytorch.utilities.parsing|pytorch_lightning.utilities.parsing: AttributeDict
        easydict: EasyDict
        """,
    ),
    Known(
        "a callback's class, the key of its state in Lightning before 1.5",
        usage.mentioned,
        """
        pytorch_lightning.callbacks.model_checkpoint: ModelCheckpoint
        pytorch_lightning.callbacks.early_stopping: EarlyStopping
        """,
    ),
    Known(
        "an enum of Lightning",
        usage.member,
        "lightning.pytorch.trainer.states|pytorch_lightning.trainer.states: RunningStage TrainerFn TrainerStatus",
    ),
    Known(
        "part of an OmegaConf configuration",
        usage.filled,
        """
        omegaconf.base: ContainerMetadata Metadata UnionNode  omegaconf.dictconfig: DictConfig
        omegaconf.listconfig: ListConfig  omegaconf.tupleconfig: TupleConfig
        omegaconf.nodes: AnyNode BooleanNode BytesNode EnumNode FloatNode IntegerNode InterpolationResultNode
            LiteralNode NoneNode PathNode StringNode
        """,
    ),
    Known(
        "the training state of Megatron or fairseq",
        usage.filled,
        """
        fp16.loss_scaler|megatron.fp16.loss_scaler|megatron.fp16_deprecated.loss_scaler: DynamicLossScaler LossScaler
        fairseq.data.dictionary: Dictionary
        fairseq.meters|fairseq.logging.meters: AverageMeter StopwatchMeter TimeMeter
        """,
    ),
    Known(
        "an ultralytics model",
        usage.filled,
        """
        ultralytics.nn.tasks: ClassificationModel DepthModel DetectionModel OBBModel PoseModel RTDETRDetectionModel
            SegmentationModel SemanticSegmentationModel WorldModel YOLOEModel YOLOESegModel
        """,
        "evaluates the text of a model's description",
    ),
    Known(
        "a layer or loss of ultralytics",
        usage.filled,
        """
        ultralytics.nn.modules.conv|ultralytics.nn.modules: CBAM ChannelAttention Concat Conv Conv2 ConvTranspose DWConv
            DWConvTranspose2d Focus GhostConv Index LightConv RepConv SpatialAttention
        ultralytics.nn.modules.block|ultralytics.nn.modules: A2C2f AAttn ABlock AConv ADown Attention BNContrastiveHead
            Bottleneck BottleneckCSP C1 C2 C2PSA C2f C2fAttn C2fCIB C2fPSA C3 C3Ghost C3TR C3f C3k C3k2 C3x CBFuse
            CBLinear CIB ContrastiveHead DFL ELAN1 GhostBottleneck HGBlock HGStem ImagePoolingAttn MaxSigmoidAttnBlock
            PSA PSABlock Proto Proto26 RealNVP RepBottleneck RepC3 RepCSP RepNCSPELAN4 RepVGGDW ResNetBlock ResNetLayer
            Residual SAVPE SCDown SPP SPPELAN SPPF SwiGLUFFN
        ultralytics.nn.modules.head|ultralytics.nn.modules: Classify Depth Detect LRPCHead OBB OBB26 Pose Pose26
            RTDETRDecoder Segment Segment26 SemanticSegment WorldDetect YOLOEDetect YOLOESegment YOLOESegment26
            v10Detect
        ultralytics.nn.modules.transformer: AIFI DeformableTransformerDecoder DeformableTransformerDecoderLayer
            LayerNorm2d MLP MLPBlock MSDeformAttn TransformerBlock TransformerEncoderLayer TransformerLayer
        ultralytics.utils.loss: BboxLoss DFLoss E2EDetectLoss E2ELoss KeypointLoss RotatedBboxLoss v8ClassificationLoss
            v8DetectionLoss v8OBBLoss v8PoseLoss v8SegmentationLoss BCEDiceLoss DepthLoss26 FocalLoss
            MultiChannelDiceLoss PoseLoss26 RLELoss SegmentLoss26 SemanticSegmentationLoss TVPDetectLoss TVPSegmentLoss
            VarifocalLoss
        ultralytics.utils.tal: PoseTaskAlignedAssigner RotatedTaskAlignedAssigner SegTaskAlignedAssigner
            TaskAlignedAssigner
        ultralytics.nn.modules.activation: AGLU  ultralytics.nn.tasks: Ensemble
        ultralytics.models.utils.loss: DETRLoss RTDETRDetectionLoss  ultralytics.models.utils.ops: HungarianMatcher
        """,
    ),
    Known("a layer of ultralytics", usage.filled, "ultralytics.nn.modules.block: TorchVision", "may download a model"),
    Known(
        "a transform of ultralytics",
        usage.filled,
        "ultralytics.data.augment|ultralytics.yolo.data.augment: CenterCrop ClassifyLetterBox LetterBox ToTensor",
    ),
    Known("mmengine's log of one value", usage.filled, "mmengine.logging.history_buffer: HistoryBuffer"),
    Known(
        "a statistic that mmengine's log keeps",
        usage.mentioned,
        "mmengine.logging.history_buffer: HistoryBuffer.current HistoryBuffer.max HistoryBuffer.mean HistoryBuffer.min",
    ),
    Known("part of an mmengine configuration", usage.container, "mmengine.config.config: ConfigDict"),
    Known("an mmengine configuration", usage.filled, "mmengine.config.config: Config", READS_FILES),
    Known("ultralytics' settings", usage.built, "ultralytics.utils|ultralytics.yolo.utils: IterableSimpleNamespace"),
)


def is_model_config(name: Global) -> bool:
    """`LlamaConfig` in Llama's own module, and nothing that the module merely imports."""
    match name.module.split(".", 3):
        case ["transformers", "models", model, module] if model and module == f"configuration_{model}":
            is_own = name.name.lower().replace("_", "").startswith(model.replace("_", ""))
            return is_own and model != "auto" and name.name.isidentifier() and name.name.endswith("Config")
    return False
