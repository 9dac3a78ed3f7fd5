"""Attention for many prompts packed into one sequence, over a pool of cached keys and values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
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
_KEY_MULTIPLE = 16  # CUDA would copy a mask of another width in every layer, to align its rows.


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
        self.input_ids = self._on_device(_joined(node.tokens for node in nodes))[None]
        self.position_ids = self._on_device(_owners_and_positions(nodes)[1])[None]
        self.slots = self._on_device(_joined(node.slots for node in nodes))
        self.last_token: dict[Node, int] = {}
        self.blocks: list[_Block] = []
        end = 0
        for group in _groups(nodes, block_tokens):
            start = end
            for node in group:
                end += len(node.tokens)
                self.last_token[node] = end - 1
            self.blocks.append(self._block(group, slice(start, end)))

    def _on_device(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(values).to(self.pool.device)

    def _block(self, group: Sequence[Node], queries: slice) -> _Block:
        """The host says only which nodes see which. The device spreads that over their tokens."""
        lineages = [node.lineage() for node in group]
        columns: dict[Node, int] = {}
        seen = [[columns.setdefault(node, len(columns)) for node in reversed(lineage)] for lineage in lineages]
        between_nodes = np.full((len(group), len(columns) + 1), -np.inf, dtype=np.float32)  # Nobody sees the last.
        between_nodes[np.repeat(np.arange(len(group)), list(map(len, seen))), _joined(seen)] = 0

        slots = _joined(node.slots for node in columns)
        padding = -len(slots) % _KEY_MULTIPLE
        keys = np.empty((3, len(slots) + padding), dtype=np.int64)
        keys[:, : len(slots)] = slots, *_owners_and_positions(list(columns))
        keys[:, len(slots) :] = [[slots[0]], [len(columns)], [0]]  # An unwritten slot could hold a NaN.
        key_slots, key_owners, key_positions = self._on_device(keys)

        by_node = self._on_device(between_nodes).to(self.pool.dtype).index_select(1, key_owners)
        mask = by_node.index_select(0, self._on_device(_owners_and_positions(group)[0]))
        mask.masked_fill_(key_positions > self.position_ids[0, queries, None], -torch.inf)
        return _Block(queries, key_slots, mask)


def _joined(parts: Iterable[Sequence[int]]) -> NDArray[np.int64]:
    return np.fromiter(chain.from_iterable(parts), dtype=np.int64)


def _owners_and_positions(nodes: Sequence[Node]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each token of `nodes` in turn, the index of its node and its position in the prompt."""
    starts, lengths = np.array([(node.start, len(node.tokens)) for node in nodes], dtype=np.int64).T
    owners = np.repeat(np.arange(len(nodes), dtype=np.int64), lengths)
    return owners, np.arange(len(owners)) + (starts + lengths - lengths.cumsum())[owners]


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
    # Each key head is a batch entry that its query heads view in common. With a mask, `enable_gqa` would rule
    # out CUDA's flash and memory-efficient kernels.
    queries = query[0].unflatten(0, (key.shape[1], -1))  # [key heads, query heads of each, tokens, head size]
    outputs = []
    for block in packing.blocks:
        block_keys, block_values = (
            part.index_select(0, block.slots).transpose(0, 1)[:, None].expand(-1, queries.shape[1], -1, -1)
            for part in (keys, values)
        )
        attended = scaled_dot_product_attention(
            queries[:, :, block.queries], block_keys, block_values, attn_mask=block.mask, scale=scaling
        )
        outputs.append(attended.permute(2, 0, 1, 3))
    return torch.cat(outputs).flatten(1, 2)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
