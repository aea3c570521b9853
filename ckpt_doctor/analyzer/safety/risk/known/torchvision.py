"""Known names of torchvision."""

from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.known.entry import Known

ENTRIES = (
    Known(
        "a model or layer of torchvision",
        usage.filled,
        """
        torchvision.models._utils: IntermediateLayerGetter  torchvision.models.alexnet: AlexNet
        torchvision.models.convnext: CNBlock ConvNeXt LayerNorm2d
        torchvision.models.densenet: DenseNet _DenseBlock _DenseLayer _Transition
        torchvision.models.detection.anchor_utils: AnchorGenerator DefaultBoxGenerator
        torchvision.models.detection.backbone_utils: BackboneWithFPN
        torchvision.models.detection.faster_rcnn: FastRCNNConvFCHead FastRCNNPredictor FasterRCNN TwoMLPHead
        torchvision.models.detection.fcos: FCOS FCOSClassificationHead FCOSHead FCOSRegressionHead
        torchvision.models.detection.generalized_rcnn: GeneralizedRCNN
        torchvision.models.detection.keypoint_rcnn: KeypointRCNN KeypointRCNNHeads KeypointRCNNPredictor
        torchvision.models.detection.mask_rcnn: MaskRCNN MaskRCNNHeads MaskRCNNPredictor
        torchvision.models.detection.retinanet: RetinaNet RetinaNetClassificationHead RetinaNetHead
            RetinaNetRegressionHead
        torchvision.models.detection.roi_heads: RoIHeads
        torchvision.models.detection.rpn: RPNHead RegionProposalNetwork
        torchvision.models.detection.ssd: SSD SSDClassificationHead SSDFeatureExtractorVGG SSDHead SSDRegressionHead
            SSDScoringHead
        torchvision.models.detection.ssdlite: SSDLiteClassificationHead SSDLiteFeatureExtractorMobileNet SSDLiteHead
            SSDLiteRegressionHead
        torchvision.models.detection.transform: GeneralizedRCNNTransform
        torchvision.models.efficientnet: EfficientNet FusedMBConv MBConv
        torchvision.models.googlenet: BasicConv2d GoogLeNet Inception InceptionAux
        torchvision.models.inception: BasicConv2d Inception3 InceptionA InceptionAux InceptionB InceptionC InceptionD
            InceptionE
        torchvision.models.maxvit: MBConv MaxVit MaxVitBlock MaxVitLayer PartitionAttentionLayer
            RelativePositionalMultiHeadAttention SwapAxes WindowDepartition WindowPartition
        torchvision.models.mnasnet: MNASNet _InvertedResidual
        torchvision.models.mobilenetv2: InvertedResidual MobileNetV2
        torchvision.models.mobilenetv3: InvertedResidual MobileNetV3
        torchvision.models.optical_flow.raft: BottleneckBlock ConvGRU CorrBlock FeatureEncoder FlowHead MaskPredictor
            MotionEncoder RAFT RecurrentBlock ResidualBlock UpdateBlock
        torchvision.models.quantization.googlenet: QuantizableBasicConv2d QuantizableGoogLeNet QuantizableInception
            QuantizableInceptionAux
        torchvision.models.quantization.inception: QuantizableBasicConv2d QuantizableInception3 QuantizableInceptionA
            QuantizableInceptionAux QuantizableInceptionB QuantizableInceptionC QuantizableInceptionD
            QuantizableInceptionE
        torchvision.models.quantization.mobilenetv2: QuantizableInvertedResidual QuantizableMobileNetV2
        torchvision.models.quantization.mobilenetv3: QuantizableInvertedResidual QuantizableMobileNetV3
            QuantizableSqueezeExcitation
        torchvision.models.quantization.resnet: QuantizableBasicBlock QuantizableBottleneck QuantizableResNet
        torchvision.models.quantization.shufflenetv2: QuantizableInvertedResidual QuantizableShuffleNetV2
        torchvision.models.regnet: AnyStage BottleneckTransform RegNet ResBottleneckBlock SimpleStemIN
        torchvision.models.resnet: BasicBlock Bottleneck ResNet
        torchvision.models.segmentation._utils: _SimpleSegmentationModel
        torchvision.models.segmentation.deeplabv3: ASPP ASPPConv ASPPPooling DeepLabHead DeepLabV3
        torchvision.models.segmentation.fcn: FCN FCNHead  torchvision.models.segmentation.lraspp: LRASPP LRASPPHead
        torchvision.models.shufflenetv2: InvertedResidual ShuffleNetV2  torchvision.models.squeezenet: Fire SqueezeNet
        torchvision.models.swin_transformer: PatchMerging PatchMergingV2 ShiftedWindowAttention ShiftedWindowAttentionV2
            SwinTransformer SwinTransformerBlock SwinTransformerBlockV2
        torchvision.models.vgg: VGG
        torchvision.models.video.mvit: MViT MultiscaleAttention MultiscaleBlock Pool PositionalEncoding
        torchvision.models.video.resnet: BasicBlock BasicStem Bottleneck Conv2Plus1D Conv3DNoTemporal Conv3DSimple
            R2Plus1dStem VideoResNet
        torchvision.models.video.s3d: S3D SepInceptionBlock3D TemporalSeparableConv
        torchvision.models.video.swin_transformer: PatchEmbed3d ShiftedWindowAttention3d SwinTransformer3d
        torchvision.models.vision_transformer: Encoder EncoderBlock MLPBlock VisionTransformer
        torchvision.ops.deform_conv: DeformConv2d  torchvision.ops.drop_block: DropBlock2d DropBlock3d
        torchvision.ops.feature_pyramid_network: ExtraFPNBlock FeaturePyramidNetwork LastLevelMaxPool LastLevelP6P7
        torchvision.ops.misc: Conv2dNormActivation Conv3dNormActivation ConvNormActivation FrozenBatchNorm2d MLP Permute
            SqueezeExcitation
        torchvision.ops.poolers: MultiScaleRoIAlign  torchvision.ops.ps_roi_align: PSRoIAlign
        torchvision.ops.ps_roi_pool: PSRoIPool  torchvision.ops.roi_align: RoIAlign  torchvision.ops.roi_pool: RoIPool
        torchvision.ops.stochastic_depth: StochasticDepth
        """,
    ),
    Known(
        "a part of a torchvision model",
        usage.filled,
        """
        torchvision.models.detection._utils: BalancedPositiveNegativeSampler BoxCoder BoxLinearCoder Matcher SSDMatcher
        torchvision.models.convnext: CNBlockConfig  torchvision.models.efficientnet: FusedMBConvConfig MBConvConfig
        torchvision.models.mobilenetv3: InvertedResidualConfig  torchvision.models.video.mvit: MSBlockConfig
        """,
    ),
    Known(
        "a transform of torchvision",
        usage.filled,
        """
        torchvision.transforms._presets: ImageClassification ObjectDetection OpticalFlow SemanticSegmentation
            VideoClassification
        torchvision.transforms._transforms_video: CenterCropVideo NormalizeVideo RandomCropVideo
            RandomHorizontalFlipVideo RandomResizedCropVideo ToTensorVideo
        torchvision.transforms.autoaugment: AugMix AutoAugment RandAugment TrivialAugmentWide
        torchvision.transforms.transforms: CenterCrop ColorJitter Compose ConvertImageDtype ElasticTransform FiveCrop
            GaussianBlur Grayscale Lambda LinearTransformation Normalize PILToTensor Pad RandomAdjustSharpness
            RandomAffine RandomApply RandomAutocontrast RandomChoice RandomCrop RandomEqualize RandomErasing
            RandomGrayscale RandomHorizontalFlip RandomInvert RandomOrder RandomPerspective RandomPosterize
            RandomResizedCrop RandomRotation RandomSolarize RandomTransforms RandomVerticalFlip Resize TenCrop
            ToPILImage ToTensor
        torchvision.transforms.v2._augment: CutMix JPEG MixUp RandomErasing
        torchvision.transforms.v2._auto_augment: AugMix AutoAugment RandAugment TrivialAugmentWide
        torchvision.transforms.v2._color: ColorJitter Grayscale RGB RandomAdjustSharpness RandomAutocontrast
            RandomChannelPermutation RandomEqualize RandomGrayscale RandomInvert RandomPhotometricDistort
            RandomPosterize RandomSolarize
        torchvision.transforms.v2._container: Compose RandomApply RandomChoice RandomOrder
        torchvision.transforms.v2._deprecated: ToTensor
        torchvision.transforms.v2._geometry: CenterCrop ElasticTransform FiveCrop Pad RandomAffine RandomCrop
            RandomHorizontalFlip RandomIoUCrop RandomPerspective RandomResize RandomResizedCrop RandomRotation
            RandomShortestSize RandomVerticalFlip RandomZoomOut Resize ScaleJitter TenCrop
        torchvision.transforms.v2._meta: ClampBoundingBoxes ClampKeyPoints ConvertBoundingBoxFormat SetClampingMode
        torchvision.transforms.v2._misc: ConvertImageDtype GaussianBlur GaussianNoise Identity Lambda
            LinearTransformation Normalize SanitizeBoundingBoxes SanitizeKeyPoints ToDtype
        torchvision.transforms.v2._temporal: UniformTemporalSubsample  torchvision.transforms.v2._transform: Transform
        torchvision.transforms.v2._type_conversion: PILToTensor ToImage ToPILImage ToPureTensor
        """,
    ),
    Known(
        "an enum of image transforms",
        usage.member,
        """
        torchvision.transforms.autoaugment: AutoAugmentPolicy  torchvision.transforms.functional: InterpolationMode
        torchvision.tv_tensors._bounding_boxes: BoundingBoxFormat  PIL.Image: Resampling
        """,
    ),
    Known(
        "a class or function that a transform or model keeps",
        usage.mentioned,
        """
        torchvision.tv_tensors._image: Image  torchvision.tv_tensors._mask: Mask  torchvision.tv_tensors._video: Video
        torchvision.tv_tensors._bounding_boxes: BoundingBoxes
        torchvision.transforms.v2._utils: _find_labels_default_heuristic
        torchvision.models.optical_flow.raft: _pass_through_h  torchvision.ops.boxes: box_iou
        """,
    ),
)
