"""The engine for machines without vLLM."""
