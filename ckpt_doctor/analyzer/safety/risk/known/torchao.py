"""Known names of torchao, whose quantized weights are tensor subclasses."""

from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.known.entry import Known

ENTRIES = (
    Known(
        "a quantized tensor of torchao",
        usage.mentioned,
        """
        torchao.quantization: Float8Tensor Int4MarlinSparseTensor Int4PlainInt32Tensor Int4PreshuffledTensor Int4Tensor
            Int4TilePackedTo4dTensor Int8Tensor IntxOpaqueTensor IntxUnpackedTensor IntxUnpackedToInt8Tensor
        torchao.quantization.quantize_.workflows.float8.float8_sparse_2x4_1d_data_1d_metadata_tensor:
            Float8Sparse2x4_1DData1DMetadataTensor
        torchao.quantization.quantize_.workflows.float8.float8_sparse_2x4_2d_data_2d_metadata_tensor:
            Float8Sparse2x4_2DData2DMetadataTensor
        torchao.quantization.quantize_.workflows.nf4.nf4_tensor|torchao.dtypes.nf4tensor: NF4Tensor
        torchao.optim.subclass_4bit: OptimState4bit  torchao.optim.subclass_8bit: OptimState8bit
        torchao.optim.subclass_fp8: OptimStateFp8  torchao.float8.fsdp_utils: WeightWithDynamicFloat8CastTensor
        torchao.prototype.mx_formats.mx_tensor: MXTensor  torchao.prototype.mx_formats.nvfp4_tensor: NVFP4Tensor
        torchao.prototype.float8_opaque_tensor: Float8OpaqueTensor
        torchao.prototype.quantization.int4: Int4OpaqueTensor
        torchao.dtypes.affine_quantized_tensor: AffineQuantizedTensor  torchao.dtypes.fbgemm_fp8_tensor: FbgemmFp8Tensor
        torchao.dtypes.floatx.float8_layout: Float8AQTTensorImpl  torchao.dtypes.uintx.plain_layout: PlainAQTTensorImpl
        torchao.dtypes.uintx.int4_cpu_layout: Int4CPUAQTTensorImpl  torchao.dtypes.uintx.q_dq_layout: QDQTensorImpl
        torchao.dtypes.uintx.tensor_core_tiled_layout: TensorCoreTiledAQTTensorImpl
        torchao.dtypes.uintx.uintx_layout: UintxAQTTensorImpl UintxTensor
        torchao.quantization.linear_activation_quantized_tensor: LinearActivationQuantizedTensor
        torchao.quantization.linear_activation_scale: WeightTensorWithLinearActivationScaleMetadata
        """,
    ),
    Known(
        "how a torchao tensor is quantized",
        usage.filled,
        """
        torchao.quantization.granularity: PerAxis PerBlock PerGroup PerRow PerTensor PerToken
        torchao.quantization.quantize_.workflows.float8.float8_tensor: QuantizeTensorToFloat8Kwargs
        torchao.quantization.quantize_.workflows.int8.int8_tensor: QuantizeTensorToInt8Kwargs
        torchao.prototype.mx_formats.mx_tensor: QuantizeTensorToMXKwargs
        torchao.prototype.mx_formats.nvfp4_tensor: QuantizeTensorToNVFP4Kwargs  torchao.dtypes.utils: PlainLayout
        torchao.dtypes.floatx.float8_layout: Float8Layout  torchao.dtypes.uintx.int4_cpu_layout: Int4CPULayout
        torchao.dtypes.uintx.q_dq_layout: QDQLayout
        torchao.dtypes.uintx.tensor_core_tiled_layout: TensorCoreTiledLayout
        torchao.dtypes.uintx.uintx_layout: UintxLayout
        """,
    ),
    Known(
        "a named tuple of torchao",
        usage.built,
        """
        torchao.float8.inference: Float8MMConfig  torchao.float8.float8_training_tensor: LinearMMConfig ScaledMMConfig
        """,
    ),
    Known(
        "an enum of torchao",
        usage.member,
        """
        torchao.quantization.quant_primitives: MappingType TorchAODType ZeroPointDomain
        torchao.quantization.quantize_.common.kernel_preference: KernelPreference
        torchao.quantization.quantize_.common.packing_format: PackingFormat
        torchao.quantization.quantize_.workflows.float8.float8_packing_format: Float8PackingFormat
        torchao.quantization.quantize_.workflows.intx.intx_packing_format: IntxPackingFormat
        torchao.quantization.quantize_.workflows.intx.intx_unpacked_to_int8_tensor:
            IntxUnpackedToInt8TensorActivationQuantization
        torchao.prototype.mx_formats.config: ScaleCalculationMode
        """,
    ),
    Known(
        "how torchao quantizes activations",
        usage.mentioned,
        """
        torchao.quantization.quant_api: _input_activation_quant_func_fp8 _int8_asymm_per_token_quant
            _int8_symm_per_token_quant _int8_symm_per_token_reduced_range_quant
        """,
    ),
)
