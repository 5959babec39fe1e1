"""Starting a transformer from the first blocks of GPT-2, as the EDT paper does on Atari."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from stitchrl.errors import StitchError, require
from stitchrl.nets.transformer import Block, Transformer

CONFIG, WEIGHTS = "config.json", "model.safetensors"

# Settings that GPT-2's relatives may change, with the values that our blocks compute. The first is the default.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
}


def load_gpt2(transformer: Transformer, source: str) -> None:
    """Fill the blocks from a folder, or from a model on the Hugging Face hub. Nothing changes if it fails."""
    try:
        _check_fit(transformer, json.loads(_file(source, CONFIG).read_bytes()), source)
        with safe_open(_file(source, WEIGHTS), "pt") as file:
            stored = {name.removeprefix("transformer."): name for name in file.keys()}  # noqa: SIM118 (no dict)
            weights = _rename(transformer, {name: file.get_slice(stored[name]) for name in stored})
    except StitchError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise StitchError(f"pretrained={source} is damaged or not a whole GPT-2: {error!r}") from error
    for name, own in transformer.blocks.state_dict().items():
        if weights[name].shape != own.shape or not weights[name].isfinite().all():
            raise StitchError(
                f"pretrained={source} is damaged or not a GPT-2: its weights do not fit {name}."
            )
    transformer.blocks.load_state_dict(weights)


def _file(source: str, name: str) -> Path:
    if (folder := Path(source).expanduser()).exists() or source.startswith((".", "/", "~")):
        if not (folder / name).is_file():
            raise StitchError(
                f"pretrained={source} has no {name}. Give a folder with {CONFIG} and {WEIGHTS}. Weights in "
                "other formats are not read, as they can run code."
            )
        return folder / name
    hub = require("huggingface_hub", "gpt2")
    try:
        return Path(hub.hf_hub_download(source, name))
    except Exception as error:  # the hub's errors, and those of whichever HTTP client it uses
        cause = str(error).strip().partition("\n")[0]
        raise StitchError(
            f"pretrained={source} is not a folder, and the Hugging Face hub did not give its {name}: {cause}"
        ) from error


def _check_fit(transformer: Transformer, config: dict[str, Any], source: str) -> None:
    if config.get("model_type") != "gpt2":
        raise StitchError(f"pretrained={source} is a {config.get('model_type')!r} model, not a GPT-2.")
    for name, values in SUPPORTED.items():
        if config.get(name, values[0]) not in values:
            raise StitchError(f"pretrained={source} has {name}={config[name]!r}, not GPT-2's {values[0]!r}.")
    block, layers = transformer.blocks[0], len(transformer.blocks)
    assert isinstance(block, Block)
    width, heads, most = config["n_embd"], config["n_head"], config["n_layer"]
    if (block.query.in_features, block.heads) != (width, heads) or layers > most:
        raise StitchError(
            f"pretrained={source} needs width={width}, heads={heads} and at most layers={most}, but the "
            f"settings are width={block.query.in_features}, heads={block.heads} and layers={layers}."
        )
    if not block.pre_norm:
        raise StitchError("GPT-2's weights need a transformer that was made with pre_norm=True.")


def _rename(transformer: Transformer, stored: dict[str, Any]) -> dict[str, Tensor]:
    """GPT-2's tensors under our blocks' names. Only those that are used are read."""
    weights, last = dict[str, Tensor](), len(transformer.blocks) - 1
    for kind in ("weight", "bias"):
        for layer in range(last + 1):
            theirs = {
                name: stored[f"h.{layer}.{name}.{kind}"][:].t()  # it keeps matrices as [inputs, outputs]
                for name in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
            }
            width = len(theirs["ln_1"])
            ours = {
                "keys_values.0": theirs["ln_1"],
                "query": theirs["attn.c_attn"][:width],
                "keys_values.1": theirs["attn.c_attn"][width:],
                "project": theirs["attn.c_proj"],
                "attention_norm": theirs["ln_2"],
                "expand": theirs["mlp.c_fc"],
                "contract": theirs["mlp.c_proj"],
            }
            weights |= {f"{layer}.{name}.{kind}": tensor for name, tensor in ours.items()}
        weights[f"{last}.output_norm.{kind}"] = stored[f"ln_f.{kind}"][:]
    return weights
