"""Holds a model's layers against its config: their number, their weights and the sizes of those."""

from collections.abc import Mapping

from ckpt_doctor.core.codes import Code
from ckpt_doctor.core.findings import warning
from ckpt_doctor.core.patterns import regex
from ckpt_doctor.core.tensors.recipes import AnyTensor, Shape
from ckpt_doctor.core.text import counted, fold_numbers, listed, number_ranges
from ckpt_doctor.frameworks.libraries.checks.families import Config, Family, Sizes
from ckpt_doctor.frameworks.libraries.model_folder import ModelFolder, size_in

Layers = dict[int, dict[str, Shape]]
"""The shapes in each layer of one list, by their names inside the layer."""

SAME_SAVE = "take config.json and the weights from the same save"
AT_RANDOM = "which from_pretrained would start at random"
_NUMBERED = regex(r"(.+?)\.([0-9]{1,6})\.(.+)")
_EXPERT = regex(r"(.+\.experts)\.([0-9]+)\.")
_MAIN_STACK = regex(
    r"(?:(?P<root>\w+)\.)??(?P<text>language_model\.(?:model\.)?|text_model\.)?"
    r"(?:(?P<side>encoder|decoder|transformer)\.)?(?:layers?|blocks?|h)"
)
_WHOLE_MODEL = regex(r"(?:language_model|text_model|transformer)\..+|(?:en|de)coder\.block")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_SIDE_DEPTHS = {
    "encoder": ("encoder_layers", "num_encoder_layers"),
    "decoder": ("decoder_layers", "num_decoder_layers"),
}
_IN_SOME_LAYERS = regex(r"relative_attention_bias|inv_freq|\battn\.(?:masked_)?bias")
_PREDICTION_LAYERS = regex(r"nextn|mtp")
_MOST_LAYERS = 100_000


def stacks_in(weights: Mapping[str, AnyTensor]) -> dict[str, Layers]:
    """Each numbered list of modules by its name, such as `model.layers`."""
    stacks: dict[str, Layers] = {}
    for name, tensor in weights.items():
        if match := _NUMBERED.fullmatch(name):
            stacks.setdefault(match[1], {}).setdefault(int(match[2]), {})[match[3]] = tensor.shape
    return stacks


def outside_layers(weights: Mapping[str, AnyTensor]) -> list[str]:
    return [name for name in weights if not _NUMBERED.fullmatch(name)]


def check_depth(model: ModelFolder, stack: str, layers: Layers, depth: int) -> bool:
    """Whether the first `depth` layers are all there. If not, that is reported."""
    lost = [number for number in range(min(depth, _MOST_LAYERS)) if number not in layers]
    if lost:
        numbers = number_ranges(lost) if len(lost) == 1 else f"{{{number_ranges(lost)}}}"
        message = f"config.json asks for {counted(depth, 'layer')}, but the weights lack {stack}.{numbers}, {AT_RANDOM}"
        model.mismatch(message, SAME_SAVE)
    return not lost


def check_layers(model: ModelFolder, config: Config) -> bool:
    """Check the layers. False if the weights are not named as we expect, so that nothing can be said of them."""
    stacks = _main_stacks(stacks_in(model.weights), config)
    family = config.family
    if not stacks or (family and not _is_laid_out_as(family, stacks)):
        model.doubt()
        return False
    for stack, layers in stacks.items():
        depth = _depth_of(stack, config, is_alone=len(stacks) == 1)
        if depth is None:
            model.doubt()
        elif check_depth(model, stack, layers, depth):
            _check_surplus(model, config, stack, layers, depth)
            _check_weights_of_layers(model, config, stack, {number: layers[number] for number in range(depth)})
    return True


def check_experts(model: ModelFolder, config: Config) -> None:
    """Find a mixture that has another number of experts than the config, as one rank has under expert parallelism."""
    asked = size_in(config.text, "num_local_experts", "num_experts", "n_routed_experts")
    if asked is None or model.loads is False:
        return
    found: dict[str, set[str]] = {}
    for match in filter(None, map(_EXPERT.match, model.weights)):
        found.setdefault(match[1], set()).add(match[2])
    for stack, numbers in found.items():
        if len(numbers) != asked:
            message = f"{stack} has {counted(len(numbers), 'expert')}, but config.json asks for {asked:,}"
            model.mismatch(message, SAME_SAVE, is_certain=config.family is not None)
            return
    if config.family and not config.family.has_equal_layers and not any(".experts." in name for name in model.weights):
        model.doubt()


def _main_stacks(stacks: Mapping[str, Layers], config: Config) -> dict[str, Layers]:
    """The lists of layers that the config's depth counts: not those of a vision tower, nor of a user's wrapper."""
    main = {}
    for stack, layers in stacks.items():
        match = _MAIN_STACK.fullmatch(stack)
        if match is None or (match["root"] and not config.is_attribute(match["root"])):
            continue
        if match["root"] and _is_wrapped(stack):
            continue
        is_part = any(isinstance(config.fields.get(f"{match['side']}{end}"), dict) for end in ("", "_config"))
        if match["text"] or not (is_part or (match["side"] and config.text is not config.fields)):
            main[stack] = layers
    return main


def _is_wrapped(stack: str) -> bool:
    """Whether a name with a root is that of a whole model inside another class, as `model.transformer.h` is."""
    if stack.startswith(("model.language_model.layers", "model.text_model.", "distilbert.", "transformer.")):
        return False
    return _WHOLE_MODEL.fullmatch(stack.partition(".")[2]) is not None


def _is_laid_out_as(family: Family, stacks: Mapping[str, Layers]) -> bool:
    return len(stacks) == 1 and not stacks.keys().isdisjoint([family.stack, f"{family.root}.{family.stack}"])


def _depth_of(stack: str, config: Config, *, is_alone: bool) -> int | None:
    """The number of layers. Of several general fields the least counts, as another may count sublayers."""
    side = next((side for side in _SIDE_DEPTHS if side in stack.split(".")), "")
    if depth := size_in(config.text, *_SIDE_DEPTHS.get(side, ())):
        return depth
    if not is_alone:
        return size_in(config.text, "num_layers") if side else None
    return min(filter(None, (size_in(config.text, field) for field in _DEPTHS)), default=None)


def _check_surplus(model: ModelFolder, config: Config, stack: str, layers: Layers, depth: int) -> None:
    """Layers past the depth are dropped in silence. Those that predict further tokens are meant to be."""
    if len(layers) == depth or any(_PREDICTION_LAYERS.search(field) and size for field, size in config.text.items()):
        return
    model.doubt()
    if config.family and layers.get(depth) == layers[0]:
        message = (
            f"{stack} has {len(layers):,} layers, but config.json asks for {depth:,}, so from_pretrained drops the rest"
        )
        model.report(warning(Code.MODEL_MISMATCH, model.weights_path, message, f"unless that is meant, {SAME_SAVE}"))


def _check_weights_of_layers(model: ModelFolder, config: Config, stack: str, layers: Layers) -> None:
    family = config.family
    lost = _lost_by_comparison(stack, layers)
    if family is None:
        _check_hidden_size(model, config)
        has_final_norm = any(len(model.weights[name].shape) == 1 for name in outside_layers(model.weights))
        if lost or not has_final_norm or not _has_the_widths(config, layers):
            model.doubt()
        return
    if lost and not family.has_equal_layers:
        model.doubt()
        lost = []
    base = stack.removesuffix(family.stack)
    expected = {f"{stack}.{n}.{name}": sizes for n in layers for name, sizes in family.in_each_layer.items()}
    expected |= {base + name: sizes for name, sizes in family.in_base_model.items()}
    # Another program's quantization gives a layer other names, and may leave the config as it was.
    if any(not tensor.dtype.is_float for name, tensor in model.weights.items() if name.endswith("weight")):
        model.doubt()
        return
    lost += [name for name in expected if name not in model.weights]
    if lost:
        model.mismatch(f"it lacks {listed(fold_numbers(dict.fromkeys(lost)), 3)}, {AT_RANDOM}", SAME_SAVE)
    if _lacks_biases(config, layers):
        model.doubt()
    _check_sizes(model, config, {name: sizes for name, sizes in expected.items() if name in model.weights})


def _lacks_biases(config: Config, layers: Layers) -> bool:
    has_attention_bias = config.text.get("attention_bias") or config.fields["model_type"] == "qwen2"
    asked = {"self_attn.q_proj": has_attention_bias, "mlp.up_proj": config.text.get("mlp_bias")}
    return any(asked[name] and f"{name}.weight" in layers[0] and f"{name}.bias" not in layers[0] for name in asked)


def _lost_by_comparison(stack: str, layers: Layers) -> list[str]:
    """The weights that the fullest layer has, and that are lacking in a layer with none of its own."""
    names = {n: {name for name in layer if not _IN_SOME_LAYERS.search(name)} for n, layer in layers.items()}
    fullest = max(names.values(), key=len)
    return [f"{stack}.{n}.{name}" for n, own in names.items() if own < fullest for name in sorted(fullest - own)]


def _check_hidden_size(model: ModelFolder, config: Config) -> None:
    """Whatever the architecture, some weight is as wide as the hidden size."""
    hidden = size_in(config.text, "hidden_size")
    if hidden is None or model.loads is False or any(hidden in tensor.shape for tensor in model.weights.values()):
        return
    message = f"config.json has a hidden_size of {hidden:,}, but no weight has that size"
    model.mismatch(message, SAME_SAVE, is_certain=not config.is_quantized and "embedding_dim" not in config.text)


def _has_the_widths(config: Config, layers: Layers) -> bool:
    """Whether the config's widths occur in the layers at all, alone or as two fused matrices."""
    present = {size for layer in layers.values() for shape in layer.values() for size in shape}
    has_experts = any("expert" in field for field in config.text)  # They have a width of their own.
    widths = [config.size("hidden"), None if has_experts else config.size("inner")]
    return all(width in present or 2 * width in present for width in widths if width)


def _check_sizes(model: ModelFolder, config: Config, expected: Mapping[str, Sizes]) -> None:
    known = {size: config.size(size) for size in {size for sizes in expected.values() for size in sizes}}
    if None in known.values():
        model.doubt()
    wrong = {}
    for name, sizes in expected.items():
        shape = model.weights[name].shape
        asked = [known[size] or (shape[axis] if axis < len(shape) else 0) for axis, size in enumerate(sizes)]
        if list(shape) != asked:
            wrong[name] = asked
    if not wrong:
        return
    name, asked = next(iter(wrong.items()))
    shape = model.weights[name].shape
    message = f"{name} has shape {list(shape)}, but config.json asks for {asked}"
    if len(wrong) > 1:
        message += f", and {counted(len(wrong) - 1, 'more weight differs', 'more weights differ')}"
    help = SAME_SAVE
    if _is_a_slice(shape, asked):
        help += ". If one rank of several saved these, they are its slices: gather the weights before saving"
    model.mismatch(message, help)


def _is_a_slice(shape: Shape, whole: list[int]) -> bool:
    """Whether it is flattened, or an equal share along one axis, as FSDP and tensor parallelism leave a matrix."""
    if len(shape) != len(whole):
        return len(shape) == 1
    cut = [(part, size) for part, size in zip(shape, whole, strict=True) if part != size]
    return len(cut) == 1 and 0 < 2 * cut[0][0] <= cut[0][1] + 1
