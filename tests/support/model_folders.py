"""Model folders as the real libraries save them, and the edits that users make to them."""

import json
import shlex

import torch
from safetensors.torch import load_file, save_file

from tests.support.program import doctor


def tokenizer_of(size):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, unk_token="w0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


def tiny(class_name, **changes):
    import transformers

    kind = getattr(transformers, class_name)
    sizes = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    if class_name.startswith("T5"):
        sizes = {"vocab_size": 40, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
    elif class_name.startswith("GPT2"):
        sizes |= {"bos_token_id": 1, "eos_token_id": 2}
    else:
        sizes |= {"intermediate_size": 12, "num_key_value_heads": 2, "head_dim": 4}
    torch.manual_seed(0)
    return kind(kind.config_class(**sizes | changes))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(path, edit):
    """Replace the file's tensors by what `edit` makes of them."""
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(weights), path, {"format": "pt"})


def without(text):
    return lambda weights: {name: tensor for name, tensor in weights.items() if text not in name}


def prefixed(prefix):
    return lambda weights: {prefix + name: tensor for name, tensor in weights.items()}


def problems(report):
    return [finding for finding in report.findings if finding.severity != "note" and finding.code != "needs-allowlist"]


def paste(finding, output):
    """Run the command that a finding offers."""
    done = doctor(*shlex.split(finding.help.command)[1:], "-o", output)
    assert done.returncode == 0, done.stderr
    return output
