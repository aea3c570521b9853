"""Known names of torch."""

from collections.abc import Iterable

from ckpt_doctor.analyzer.safety.releases import RELEASES
from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.known.entry import Known


def _spelled(names: Iterable[str]) -> str:
    return " ".join("{}: {}".format(*name.rsplit(".", 1)) for name in names)


def _in_1d_to_3d(stems: str) -> str:
    return " ".join(f"{stem}{dimensions}d" for stem in stems.split() for dimensions in (1, 2, 3))


_DEFAULTS = {name for release in RELEASES for name in release.defaults if name.startswith("torch.")}
_FUNCTIONS = {name for name in _DEFAULTS if "._rebuild_" in name}
_TENSOR_TYPES = {name for name in _DEFAULTS if name.endswith("Tensor")}
_ACTIVATIONS = """
    relu relu6 gelu silu mish elu selu celu glu leaky_relu prelu rrelu sigmoid logsigmoid log_sigmoid tanh hardtanh
    hardswish hardsigmoid hardshrink softshrink tanhshrink softplus softsign softmax log_softmax softmin normalize
    dropout mse_loss l1_loss smooth_l1_loss huber_loss nll_loss cross_entropy binary_cross_entropy kl_div
    binary_cross_entropy_with_logits cosine_similarity pairwise_distance interpolate
"""
_MATH = "relu sigmoid tanh exp log sin cos abs sqrt square softmax log_softmax mean sum max min add mul cat stack"
_LAZY_LAYERS = "Linear " + _in_1d_to_3d("Conv ConvTranspose BatchNorm InstanceNorm")

# A later row overrides an earlier one.
ENTRIES = (
    Known("a dtype or storage type", usage.mentioned, _spelled(_DEFAULTS)),
    Known(
        "a constant of torch",
        usage.mentioned,
        """
        torch: contiguous_format channels_last channels_last_3d preserve_format dtype _UntypedStorage
        torch.storage: _UntypedStorage  torch._C: _VariableFunctionsClass
        """,
    ),
    Known(
        "a tensor",
        usage.tensor,
        _spelled(_FUNCTIONS)
        + """
        torch._utils: _rebuild_sparse_csr_tensor _rebuild_xla_tensor
        torch.nested._internal.nested_tensor: _rebuild_njt
        """,
    ),
    Known(
        "a tensor with a class or attributes of its own",
        usage.rebuilt,
        "torch._tensor: _rebuild_from_type _rebuild_from_type_v2  torch.tensor: _rebuild_from_type",
        "calls any function and sets up its result",
    ),
    Known("a tensor", usage.old_tensor, _spelled(_TENSOR_TYPES) + " torch.autograd.variable: Variable"),
    Known("a parameter", usage.parameter, "torch.nn.parameter: Parameter UninitializedParameter UninitializedBuffer"),
    Known("a shape", usage.size, "torch: Size"),
    Known("a layout", usage.layout, "torch.serialization: _get_layout"),
    Known("a device or version", usage.literal, "torch: device  torch.torch_version: TorchVersion"),
    Known(
        "a named tuple of torch",
        usage.built,
        """
        torch.return_types: kthvalue max median min mode sort topk  torch.nn.utils.rnn: PackedSequence
        torch.nn.modules.module: _IncompatibleKeys
        """,
    ),
    Known("torch's random generator", usage.built, "torch._C: Generator"),
    Known("a storage in a plain pickle", usage.rebuilt, "torch.storage: _load_from_bytes", "unpickles other data"),
    Known(
        "a tensor subclass of torch",
        usage.mentioned,
        """
        torch.nested._internal.nested_tensor: NestedTensor
        torch.distributed.tensor|torch.distributed._tensor.api|torch.distributed.tensor._api: DTensor
        torch.distributed._shard.sharded_tensor.api: ShardedTensor
        """,
    ),
    Known(
        "a layer of torch.nn",
        usage.filled,
        f"""
        torch.nn.modules.module: Module _WrappedHook
        torch.nn.modules.container: Container ModuleDict ModuleList ParameterDict ParameterList Sequential
        torch.nn.modules.linear: Bilinear Identity LazyLinear Linear NonDynamicallyQuantizableLinear _LinearWithBias
        torch.nn.modules.conv: {_in_1d_to_3d("Conv ConvTranspose LazyConv LazyConvTranspose")}
        torch.nn.modules.pooling: FractionalMaxPool2d FractionalMaxPool3d
            {_in_1d_to_3d("AdaptiveAvgPool AdaptiveMaxPool AvgPool LPPool MaxPool MaxUnpool")}
        torch.nn.modules.padding: {_in_1d_to_3d("CircularPad ConstantPad ReflectionPad ReplicationPad ZeroPad")}
        torch.nn.modules.batchnorm: SyncBatchNorm {_in_1d_to_3d("BatchNorm LazyBatchNorm")}
        torch.nn.modules.instancenorm: {_in_1d_to_3d("InstanceNorm LazyInstanceNorm")}
        torch.nn.modules.normalization: CrossMapLRN2d GroupNorm LayerNorm LocalResponseNorm RMSNorm
        torch.nn.modules.dropout: AlphaDropout Dropout FeatureAlphaDropout {_in_1d_to_3d("Dropout")}
        torch.nn.modules.activation: CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid
            LogSoftmax Mish MultiheadAttention PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmax2d Softmin
            Softplus Softshrink Softsign Tanh Tanhshrink Threshold
        torch.nn.modules.loss: BCELoss BCEWithLogitsLoss CTCLoss CosineEmbeddingLoss CrossEntropyLoss GaussianNLLLoss
            HingeEmbeddingLoss HuberLoss KLDivLoss L1Loss LinearCrossEntropyLoss MSELoss MarginRankingLoss
            MultiLabelMarginLoss MultiLabelSoftMarginLoss MultiMarginLoss NLLLoss NLLLoss2d PoissonNLLLoss SmoothL1Loss
            SoftMarginLoss TripletMarginLoss TripletMarginWithDistanceLoss
        torch.nn.modules.rnn: GRU GRUCell LSTM LSTMCell RNN RNNBase RNNCell RNNCellBase
        torch.nn.modules.transformer: Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder
            TransformerEncoderLayer
        torch.nn.modules.sparse: Embedding EmbeddingBag
        torch.nn.modules.upsampling: Upsample UpsamplingBilinear2d UpsamplingNearest2d
        torch.nn.modules.adaptive: AdaptiveLogSoftmaxWithLoss  torch.nn.modules.channelshuffle: ChannelShuffle
        torch.nn.modules.distance: CosineSimilarity PairwiseDistance  torch.nn.modules.flatten: Flatten Unflatten
        torch.nn.modules.fold: Fold Unfold  torch.nn.modules.pixelshuffle: PixelShuffle PixelUnshuffle
        torch.nn.parallel.data_parallel: DataParallel  torch.optim.swa_utils: AveragedModel
        torch.nn.utils.weight_norm: WeightNorm  torch.nn.utils.prune: CustomFromMask L1Unstructured RandomUnstructured
        torch.nn.utils.spectral_norm: SpectralNorm SpectralNormLoadStateDictPreHook SpectralNormStateDictHook
        torch.utils.hooks: RemovableHandle  torch.ao.quantization.stubs: DeQuantStub QuantStub
        torch.ao.nn.quantized.modules.functional_modules: FloatFunctional
        """,
    ),
    Known(
        "a probability distribution",
        usage.filled,
        "torch.distributions.beta: Beta  torch.distributions.dirichlet: Dirichlet",
    ),
    Known("a layer's backend before torch 1.3", usage.literal, "torch.nn.backends.thnn: _get_thnn_function_backend"),
    Known(
        "a function that a layer keeps",
        usage.mentioned,
        f"""
        torch.nn.functional|torch._C._nn: {_ACTIVATIONS}
        torch._C: {" ".join(f"_VariableFunctionsClass.{name}" for name in _MATH.split())}
        torch.nn.init: constant_ dirac_ eye_ kaiming_normal_ kaiming_uniform_ normal_ ones_ orthogonal_ sparse_
            trunc_normal_ uniform_ xavier_normal_ xavier_uniform_ zeros_
        """,
    ),
    Known(
        "an optimizer, scheduler or scaler of torch",
        usage.filled,
        """
        torch.optim: Adafactor Muon  torch.optim._adafactor: Adafactor  torch.optim.adadelta: Adadelta
        torch.optim.adagrad: Adagrad  torch.optim.adam: Adam  torch.optim.adamax: Adamax  torch.optim.adamw: AdamW
        torch.optim.asgd: ASGD  torch.optim.lbfgs: LBFGS  torch.optim.nadam: NAdam  torch.optim.radam: RAdam
        torch.optim.rmsprop: RMSprop  torch.optim.rprop: Rprop  torch.optim.sgd: SGD
        torch.optim.sparse_adam: SparseAdam  torch.optim.optimizer: Optimizer  torch.optim.swa_utils: SWALR
        torch.optim.lr_scheduler: ChainedScheduler ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR
            ExponentialLR LambdaLR LinearLR MultiStepLR MultiplicativeLR OneCycleLR PolynomialLR ReduceLROnPlateau
            SequentialLR StepLR
        torch.amp.grad_scaler|torch.cuda.amp.grad_scaler: GradScaler
        """,
    ),
    Known(
        "a method that a layer, scheduler or scaler keeps",
        usage.mentioned,
        f"""
        torch.nn.modules.linear|torch.nn.modules.conv|torch.nn.modules.batchnorm|torch.nn.modules.instancenorm:
            {" ".join(f"Lazy{layer}._infer_parameters Lazy{layer}._lazy_load_hook" for layer in _LAZY_LAYERS.split())}
        torch.optim.lr_scheduler: OneCycleLR._annealing_cos OneCycleLR._annealing_linear CyclicLR._exp_range_scale_fn
            CyclicLR._triangular_scale_fn CyclicLR._triangular2_scale_fn
        torch.optim.swa_utils: SWALR._cosine_anneal SWALR._linear_anneal
        torch.amp.grad_scaler|torch.cuda.amp.grad_scaler: _refresh_per_optimizer_state
        """,
    ),
    Known(
        "how a tensor is spread over ranks",
        usage.built,
        """
        torch.distributed._mesh_layout: _FlatLayout _MeshLayout  torch._dynamo.decorators: _DimRange
        torch.distributed.tensor._dtensor_spec: DTensorSpec ShardOrderEntry TensorMeta
        torch.distributed._tensor.placement_types: DTensorSpec TensorMeta _Partial
        torch.distributed.tensor.placement_types|torch.distributed._tensor.placement_types:
            Partial Replicate Shard _StridedShard
        """,
    ),
    Known("a mesh of ranks", usage.filled, "torch.distributed.device_mesh: DeviceMesh", "opens network connections"),
    Known(
        "the metadata of a distributed checkpoint",
        usage.filled,
        """
        torch.distributed.checkpoint.metadata: BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex
            StorageMeta TensorProperties TensorStorageMetadata
        torch.distributed.checkpoint.filesystem: _StorageInfo _StoragePrefix
        torch.distributed.checkpoint.planner: BytesIOWriteData SavePlan TensorWriteData WriteItem
        torch.distributed._shard.sharded_tensor.metadata: ShardedTensorMetadata TensorProperties
        torch.distributed._shard.sharded_tensor.api: ShardedTensor.ProcessGroupState
        torch.distributed._shard.sharded_tensor.shard: Shard
        torch.distributed._shard.sharding_spec.chunk_sharding_spec: ChunkShardingSpec
        torch.distributed._shard.sharding_spec.api: EnumerableShardingSpec
        torch.distributed._shard.metadata: ShardMetadata  torch.distributed.remote_device: _remote_device
        torch.distributed.fsdp.api: CPUOffload FullOptimStateDictConfig FullStateDictConfig MixedPrecision
            ShardedOptimStateDictConfig ShardedStateDictConfig
        """,
    ),
    Known(
        "an enum of torch.distributed",
        usage.member,
        """
        torch.distributed.checkpoint.metadata: _MEM_FORMAT_ENCODING  torch.distributed.checkpoint.planner: WriteItemType
        torch.distributed._shard.sharded_tensor.metadata: MEM_FORMAT_ENCODING
        torch.distributed.fsdp.api: BackwardPrefetch ShardingStrategy StateDictType
        """,
    ),
    Known(
        "a list in a TorchScript archive",
        usage.rebuilt,
        """
        torch.jit._pickle: build_boollist build_doublelist build_intlist build_tensor_from_id build_tensorlist
            restore_type_tag
        """,
    ),
)
