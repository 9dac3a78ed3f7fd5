"""Attention for many prompts packed into one sequence, over a pool of cached keys and values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from anyjev_deployments.engines.torch.prefix_tree import Node

IMPLEMENTATION = "anyjev_packed"

# Architectures whose layers mix tokens through plain causal attention alone. Each is tested.
PACKABLE = frozenset(
    {"gemma", "granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe"}
)
# The other kinds choose their frequencies from the longest position in the pass.
_FIXED_ROPE = frozenset({"default", "linear", "llama3", "yarn"})


def packing_is_exact(config: Any, max_prompt_tokens: int) -> bool:
    window = getattr(config, "sliding_window", None)
    rope = getattr(config, "rope_parameters", None) or {}
    return (
        config.model_type in PACKABLE
        and (not window or window >= max_prompt_tokens)
        and rope.get("rope_type", "default") in _FIXED_ROPE
    )


@dataclass(frozen=True, slots=True)
class _Block:
    """Consecutive tokens of the pass that attend in one call."""

    queries: slice
    slots: torch.Tensor  # [keys]
    mask: torch.Tensor  # [queries, keys], added to the scores


class Packing:
    """The inputs of one forward pass over `nodes`, each after its parent or with its parent cached.

    One mask over the whole pass would cost the square of its length. Blocks of about `block_tokens`
    queries look only at the keys that one of them can see.
    """

    def __init__(self, nodes: Sequence[Node], pool: torch.Tensor, block_tokens: int) -> None:
        self.pool = pool  # [layers, 2, slots, heads, head size]
        self.input_ids = self._row([token for node in nodes for token in node.tokens])[None]
        self.position_ids = self._row([node.start + i for node in nodes for i in range(len(node.tokens))])[None]
        self.slots = self._row([slot for node in nodes for slot in node.slots])
        self.last_token: dict[Node, int] = {}
        self.blocks: list[_Block] = []
        end = 0
        for group in _groups(nodes, block_tokens):
            start = end
            for node in group:
                end += len(node.tokens)
                self.last_token[node] = end - 1
            self.blocks.append(self._block(group, slice(start, end)))

    def _row(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.pool.device)

    def _block(self, group: Sequence[Node], queries: slice) -> _Block:
        slots: list[int] = []
        columns: dict[Node, slice] = {}
        for seen in dict.fromkeys(seen for node in group for seen in reversed(node.lineage())):
            columns[seen] = slice(len(slots), len(slots) + len(seen.slots))
            slots += seen.slots
        mask = torch.full((queries.stop - queries.start, len(slots)), -torch.inf, dtype=self.pool.dtype)
        for node, rows in zip(group, mask.split([len(node.tokens) for node in group]), strict=True):
            rows[:, columns[node]].triu_(1)
            for ancestor in node.lineage()[1:]:
                rows[:, columns[ancestor]] = 0
        return _Block(queries, self._row(slots), mask.to(self.pool.device))


def _groups(nodes: Sequence[Node], most_tokens: int) -> Iterator[list[Node]]:
    group: list[Node] = []
    size = 0
    for node in nodes:
        if group and size + len(node.tokens) > most_tokens:
            yield group
            group, size = [], 0
        group.append(node)
        size += len(node.tokens)
    yield group


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, head size] and gives [1, tokens, heads, head size], as transformers expects."""
    keys, values = packing.pool[module.layer_idx]
    keys[packing.slots] = key[0].transpose(0, 1)
    values[packing.slots] = value[0].transpose(0, 1)
    outputs = [
        scaled_dot_product_attention(
            query[:, :, block.queries],
            keys.index_select(0, block.slots).transpose(0, 1)[None],
            values.index_select(0, block.slots).transpose(0, 1)[None],
            attn_mask=block.mask,
            scale=scaling,
            enable_gqa=key.shape[1] != query.shape[1],
        ).transpose(1, 2)
        for block in packing.blocks
    ]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(IMPLEMENTATION, _attend)
