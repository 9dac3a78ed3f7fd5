"""How fast this machine multiplies matrices, and how much of that a token needs."""

import time

import torch

from anyjev_deployments.engines.torch.cpu_kernels import OneDnnLinear, has_kernels

QWEN_7B = {
    "num_hidden_layers": 28,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152_064,
}


def best_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@torch.inference_mode()
def matrix_flops(dtype, seconds=2):
    """The best rate of any kernel that we know, on one large linear layer."""
    device = best_device()
    rows, width = (8192, 8192) if device == "cuda" else (1024, 2048)
    layer = torch.nn.Linear(width, 2 * width, bias=False, device=device, dtype=dtype)
    inputs = torch.randn(rows, width, device=device, dtype=dtype)
    on_onednn = device == "cpu" and has_kernels(dtype)
    times = []
    for kernel in [layer, OneDnnLinear(layer)] if on_onednn else [layer]:
        until = time.perf_counter() + seconds
        while (started := time.perf_counter()) < until:
            kernel(inputs)[0, 0].item()  # Reading a value waits for a GPU.
            times.append(time.perf_counter() - started)
    return 2 * rows * layer.weight.numel() / min(times)


def flops_a_token(config, trims_last_layer):
    """In the linear layers of a dense Llama-like model. Attention and the output layer are left out."""
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    before_attention, after_attention = queries + 2 * keys, queries + 3 * config.intermediate_size
    layers = config.num_hidden_layers
    return 2 * config.hidden_size * (layers * before_attention + (layers - trims_last_layer) * after_attention)
