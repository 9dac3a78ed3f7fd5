"""A cut model as an ordinary folder of the same architecture, which needs no code of ours to be served."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

_BLOCK = re.compile(r"model\.layers\.(\d+)\.")
_HEAD = "lm_head.weight"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.txt")


def write_cut_model(source: Path, target: Path, blocks: int, head: torch.Tensor, about: dict[str, Any]) -> None:
    """The first `blocks` of `source` under the output layer `head`. `target` appears only once it is whole."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        (draft := Path(scratch, "model")).mkdir()
        for path in (path for pattern in _SMALL_FILES for path in source.glob(pattern)):
            shutil.copyfile(path, draft / path.name)
        config = json.loads((source / "config.json").read_bytes())
        config |= {"num_hidden_layers": blocks, "tie_word_embeddings": False}
        if config.get("layer_types"):
            config["layer_types"] = config["layer_types"][:blocks]
        index = {"metadata": {}, "weight_map": _write_weights(source, draft, blocks, head)}
        for name, content in (("config.json", config), (_INDEX, index), ("lens.json", {"format": 1} | about)):
            (draft / name).write_text(json.dumps(content, indent=2) + "\n")
        draft.rename(target)


def _write_weights(source: Path, target: Path, blocks: int, head: torch.Tensor) -> dict[str, str]:
    """A file at a time, to bound the memory. Gives each weight's file."""

    def is_kept(name: str) -> bool:
        return name != _HEAD and not ((block := _BLOCK.match(name)) and int(block[1]) >= blocks)

    def save(weights: dict[str, torch.Tensor], name: str) -> dict[str, str]:
        if weights:
            save_file(weights, target / name, metadata={"format": "pt"})
            shutil.copymode(target / "config.json", target / name)  # or only its owner could serve it
        return dict.fromkeys(weights, name)

    index = source / _INDEX
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    files = save({_HEAD: head.contiguous()}, "model-head.safetensors")
    for number, name in enumerate(sorted(names), 1):
        with safe_open(source / name, "pt") as file:
            kept = {key: file.get_tensor(key) for key in filter(is_kept, file.keys())}
        files |= save(kept, f"model-{number:05}.safetensors")
    return files
