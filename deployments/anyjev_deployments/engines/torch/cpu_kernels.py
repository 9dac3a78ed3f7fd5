"""What makes a model faster on a CPU: other linear layers, and memory that stays mapped."""

import ctypes
import platform
from functools import cached_property
from typing import Any

import torch
from torch import nn

_TYPICAL_ROWS = 256  # oneDNN lays a weight out for this many tokens, and accepts any other number.
_INT8_MOST = 127
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


class OneDnnLinear(nn.Module):
    """The same arithmetic, with the weight packed once and not at every call."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self.bias = linear.bias

    @cached_property
    def weight(self) -> torch.Tensor:
        """A copy, made only for the few architectures that reach into a layer. They do so in every pass."""
        plain: torch.Tensor = self._weight.to_dense()
        return plain

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self.bias, "none", [], "")
        return outputs


class Int8Linear(nn.Module):
    """Weights scaled by output and inputs by token, so a prompt's values do not depend on its neighbours."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        weight, self._weight_scale = _quantized(linear.weight.detach(), _INT8_MOST)
        self._weight_scale = self._weight_scale[:, 0].contiguous()
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._weight = torch.ops.onednn.qlinear_prepack(weight.to(torch.int8), [_TYPICAL_ROWS, weight.shape[1]])
        self.bias = linear.bias

    @cached_property
    def weight(self) -> torch.Tensor:
        plain: torch.Tensor = self._weight.to_dense().T * self._weight_scale[:, None]
        return plain

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # Seven bits, because without VNNI the instruction adds pairs of products in sixteen.
        values, scale = _quantized(inputs, _INT8_MOST // 2)
        outputs: torch.Tensor = torch.ops.onednn.qlinear_pointwise(
            *(values.add_(64).to(torch.uint8), 1.0, 64),
            *(self._weight, self._weight_scale, self._zero_points, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        ).mul_(scale)
        return outputs if self.bias is None else outputs.add_(self.bias)


def has_kernels(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def use_cpu_kernels(model: Any, int8: bool) -> None:
    """Replace the linear layers inside the model's blocks. The output layer sees few rows, and stays."""
    if not has_kernels(model.dtype):
        return
    # By name, so that each old weight is freed before the next is copied.
    for path in [path for path, module in model.named_modules() if type(module) is nn.Linear and ".layers." in path]:
        model.set_submodule(path, (Int8Linear if int8 else OneDnnLinear)(model.get_submodule(path)))


def keep_freed_memory() -> None:
    """glibc gives large tensors back to the system, and a small model then spends much of a pass in page faults."""
    if platform.libc_ver()[0] == "glibc":
        for setting, mebibytes in ((_M_MMAP_THRESHOLD, 32), (_M_TRIM_THRESHOLD, 512), (_M_TOP_PAD, 64)):
            ctypes.CDLL(None).mallopt(setting, mebibytes << 20)


def _quantized(values: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    scale = values.abs().amax(dim=-1, keepdim=True).clamp_(min=1e-12).div_(most)
    return (values / scale).round_(), scale
