"""Nothing reads the last layer's output but at the tokens where an answer begins."""

from typing import Any

import torch
from torch import nn


class AnswerRowsOnly(nn.Module):
    """Runs a module that treats each token alone on `rows` of a pass, and gives zeros for the rest."""

    rows: torch.Tensor

    def __init__(self, inner: nn.Module, width: int) -> None:
        super().__init__()
        self._inner = inner
        self._width = width

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = inputs.new_zeros((*inputs.shape[:-1], self._width))
        if len(self.rows):
            outputs[:, self.rows] = self._inner(inputs[:, self.rows])
        return outputs


class Float32Head(nn.Module):
    """An output layer whose results are not rounded to half precision, where close logits become ties."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        # CUDA can keep the sums in float32, and so needs no second copy of the weight.
        self.weight = linear.weight.detach() if linear.weight.is_cuda else linear.weight.detach().float()
        self._bias = 0 if linear.bias is None else linear.bias.detach()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(end_dim=-2)
        logits: torch.Tensor
        if self.weight.is_cuda:
            logits = torch.mm(rows, self.weight.T, out_dtype=torch.float32)
        else:
            logits = rows.float() @ self.weight.T
        return logits.add_(self._bias).view(*inputs.shape[:-1], len(self.weight))


def trim_last_layer(model: Any) -> list[AnswerRowsOnly]:
    """Wrap what follows the last attention. The caller sets each wrapper's `rows` before every pass."""
    layer, width = model.model.layers[-1], model.config.hidden_size
    if not isinstance(layer.mlp, AnswerRowsOnly):
        layer.self_attn.o_proj = AnswerRowsOnly(layer.self_attn.o_proj, width)
        layer.mlp = AnswerRowsOnly(layer.mlp, width)
    return [layer.self_attn.o_proj, layer.mlp]
