"""The engine for GPUs: vLLM's asynchronous engine, inside the replica."""

import asyncio
import os
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyjev_core.errors import EngineError, SetupError
from anyjev_deployments.engines.language_model import LanguageModelEngine
from anyjev_deployments.prompts.builder import Prompt
from anyjev_deployments.settings import ModelSettings
from anyjev_deployments.shards import Outcome, ReplicaLostError

# Before vLLM is imported: no usage reports, and no probing of the network for this host's address.
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")

from vllm import AsyncEngineArgs, SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

# An embedded engine's own limits are a quarter of what `vllm serve` uses on a large GPU.
DEFAULT_ARGS = {"max_num_batched_tokens": 8192, "max_num_seqs": 256, "enable_prefix_caching": True}


class VllmEngine(LanguageModelEngine):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        fixed: dict[str, Any] = {
            "model": str(self.checkpoint.folder),
            "dtype": settings.dtype,
            "max_model_len": self.max_prompt_tokens + 1,
            "tensor_parallel_size": settings.tensor_parallel,
            # Inside a Ray actor vLLM would otherwise start Ray workers of its own.
            "distributed_executor_backend": "mp" if settings.tensor_parallel > 1 else "uni",
            "logprobs_mode": "raw_logprobs",  # over the whole vocabulary, or the answer mass means nothing
            "generation_config": "vllm",
            "speculative_config": None,  # breaks requests for label log-probabilities
        }
        if clashes := sorted(fixed.keys() & settings.engine_args.keys()):
            raise SetupError(f"bad configuration: engine_args.{clashes[0]} is set by anyjev-cluster itself")
        try:
            args = AsyncEngineArgs(**DEFAULT_ARGS | settings.engine_args | fixed)
        except TypeError as error:
            raise SetupError(f"bad configuration: engine_args: {error}") from None
        self._llm = AsyncLLM.from_engine_args(args)
        # Each request holds its own copy of the whole prompt, however much of it is cached.
        self._room = asyncio.Semaphore(2 * args.max_num_seqs)
        self.card = self.make_card(
            self._llm.model_config.dtype, self._precision(), args.max_num_batched_tokens, bool(settings.gpus)
        )

    def _precision(self) -> str | None:
        """Every setting besides the dtype that changes the model's arithmetic, for the profile key."""
        config = self._llm.vllm_config
        parts = [config.model_config.quantization]
        if config.cache_config.cache_dtype != "auto":
            parts.append(f"kv_cache={config.cache_config.cache_dtype}")
        if overrides := self.settings.engine_args.get("hf_overrides"):
            parts += [f"{name}={value}" for name, value in sorted(overrides.items())]
        return ",".join(filter(None, parts)) or None

    async def score(self, prompts: Sequence[Prompt]) -> list[Outcome]:
        # Cancelling a `generate` aborts its request in the engine.
        return await asyncio.gather(*map(self._score, prompts))

    async def _score(self, prompt: Prompt) -> Outcome:
        """Wide choices take several requests. Their values share one normaliser and their prefix."""
        ids = prompt.label_ids
        chunks = [ids[at : at + MAX_LOGPROB_TOKEN_IDS] for at in range(0, len(ids), MAX_LOGPROB_TOKEN_IDS)]
        try:
            async with self._room:
                tokens = prompt.tokens
                parts = await asyncio.gather(*(self._request(tokens, chunk) for chunk in chunks))
        except EngineError as error:
            return error
        logprobs = np.array([value for values, _ in parts for value in values])
        return prompt.reading(logprobs, sum(computed for _, computed in parts))

    async def _request(self, tokens: list[int], ids: list[int]) -> tuple[list[float], int]:
        params = SamplingParams(max_tokens=1, temperature=0.0, detokenize=False, logprob_token_ids=ids)
        try:
            outputs = [out async for out in self._llm.generate(tokens_input(tokens), params, uuid.uuid4().hex)]
        except EngineDeadError as error:
            raise ReplicaLostError("vLLM's engine has died; try again") from error
        except Exception as error:  # vLLM raises several unrelated kinds, and each concerns one request.
            raise EngineError(f"vLLM failed a request with {type(error.__cause__ or error).__name__}") from error
        completion = outputs[-1].outputs[0]
        # An aborted request ends without an exception and without values.
        if not completion.logprobs or not completion.logprobs[0].keys() >= set(ids):
            raise EngineError(f"vLLM did not return every label (finish reason: {completion.finish_reason})")
        row = completion.logprobs[0]
        return [row[token].logprob for token in ids], len(tokens) - (outputs[-1].num_cached_tokens or 0)

    async def check_health(self) -> None:
        await self._llm.check_health()

    def close(self) -> None:
        self._llm.shutdown()
