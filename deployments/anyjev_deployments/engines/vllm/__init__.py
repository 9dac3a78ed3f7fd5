"""The engine for GPUs. Only `core.py` and `engine.py` need vLLM itself."""

from anyjev_deployments.engines.vllm.arguments import DEFAULT_ARGS

__all__ = ["DEFAULT_ARGS"]
