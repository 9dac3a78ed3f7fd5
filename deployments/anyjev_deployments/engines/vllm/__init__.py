"""The engine for GPUs. Only `core.py` and `engine.py` need vLLM itself."""
