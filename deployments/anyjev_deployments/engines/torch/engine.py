"""The engine for machines without vLLM: transformers on a CPU, a CUDA GPU or an Apple GPU."""

import asyncio
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import psutil
import torch
from pydantic import Field
from transformers import AutoModelForCausalLM

from anyjev_core.errors import EngineError, SetupError
from anyjev_deployments.engines.language_model import LanguageModelEngine
from anyjev_deployments.engines.torch.cpu_kernels import keep_freed_memory, use_cpu_kernels
from anyjev_deployments.engines.torch.packed_attention import packing_is_exact
from anyjev_deployments.engines.torch.passes import Job, PackedPasses, PlainPasses
from anyjev_deployments.prompts.builder import Prompt
from anyjev_deployments.settings import ModelSettings, Section, parse_section
from anyjev_deployments.shards import Outcome

_MOST_JOBS_IN_A_PASS = 256  # bounds the logits, which take a vocabulary's worth of floats for each


class TorchArgs(Section):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    threads: int | None = Field(default=None, ge=1)
    batch_tokens: int | None = Field(default=None, ge=1)
    cpu_kernels: Literal["onednn", "int8", "plain"] = "onednn"
    cache_mib: int = Field(default=1024, ge=0)


class TorchEngine(LanguageModelEngine):
    """Prompts of all calls wait in one queue. A thread runs one pass at a time over the front of it, so
    cancelled work is dropped between passes, and a short prompt need not wait for the end of a long one."""

    def __init__(self, settings: ModelSettings) -> None:
        args = parse_section(TorchArgs, settings.engine_args, "engine_args")
        super().__init__(settings)
        device = _best_device() if args.device == "auto" else args.device
        # Most CPUs have no bfloat16 arithmetic, and emulate it several times slower than float32.
        dtype = "float32" if settings.dtype == "auto" and device == "cpu" else settings.dtype
        model: Any = AutoModelForCausalLM.from_pretrained(self.checkpoint.folder, dtype=dtype)
        model = model.to(device).eval()
        batch_tokens = args.batch_tokens or (1024 if device == "cpu" else 8192)
        if device == "cpu" and args.cpu_kernels != "plain" and model.dtype == torch.float32:
            use_cpu_kernels(model, int8=args.cpu_kernels == "int8")
        elif args.cpu_kernels == "int8":
            raise SetupError("bad configuration: engine_args.cpu_kernels: int8 needs a CPU and dtype float32")
        if device == "cpu":
            keep_freed_memory()
        self.passes: PackedPasses | PlainPasses
        if packing_is_exact(model.config, self.max_prompt_tokens):
            self.passes = PackedPasses(model, self.max_prompt_tokens, batch_tokens, args.cache_mib << 20)
        else:
            self.passes = PlainPasses(model)
        stored = (getattr(self.config, "quantization_config", None) or {}).get("quant_method")
        quantization = "int8-dynamic" if args.cpu_kernels == "int8" else stored
        self.card = self.make_card(model.dtype, quantization, batch_tokens, device != "cpu")
        # Ray limits a worker to one thread unless it is told otherwise.
        threads = args.threads or max(1, _cores() // settings.replicas)
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,))
        self._queue: dict[Job, asyncio.Future[Outcome]] = {}
        self._due: dict[Job, int] = {}
        self._clock = 0  # tokens computed
        self._worker: asyncio.Task[None] | None = None

    async def score(self, prompts: Sequence[Prompt]) -> list[Outcome]:
        loop = asyncio.get_running_loop()
        jobs: dict[Job, asyncio.Future[Outcome]] = {Job(prompt): loop.create_future() for prompt in prompts}
        self._queue.update(jobs)
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._work())
        try:
            return await asyncio.gather(*jobs.values())
        finally:
            for job in jobs:
                self._queue.pop(job, None)

    async def _work(self) -> None:
        while jobs := self._next_jobs():
            failure, before = None, [job.computed_tokens for job in jobs]
            try:
                await asyncio.get_running_loop().run_in_executor(self._thread, self.passes.run, jobs)
            except Exception as error:
                failure = EngineError(f"the forward pass failed: {type(error).__name__}: {error}")
            for job, had in zip(jobs, before, strict=True):
                self._clock += job.computed_tokens - had
                # A failure falls on the jobs that were in the pass, and always on the first, so the queue moves.
                outcome = job.reading or (failure if job.computed_tokens > had or job is jobs[0] else None)
                if outcome and (waiter := self._queue.pop(job, None)) and not waiter.done():
                    waiter.set_result(outcome)

    def _next_jobs(self) -> list[Job]:
        """Soonest due first. One is due when it would end if it ran alone from its arrival, so none waits for ever.

        Only between passes, which change the cache.
        """
        due = self._due
        self._due = {job: due[job] if job in due else self._clock + self._whole_passes(job) for job in self._queue}
        return sorted(self._queue, key=self._due.__getitem__)[:_MOST_JOBS_IN_A_PASS]

    def _whole_passes(self, job: Job) -> int:
        """Its tokens, rounded down so that short prompts keep their order, and each call ends before the next."""
        return self.passes.uncached_tokens(job.prompt) // self.card.batch_tokens * self.card.batch_tokens

    async def check_health(self) -> None:
        """The model lives in this process, and a failed pass is reported to its callers."""

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Two threads on one core gain nothing, but a small virtual machine's count of cores is not reliable.
    return min(allowed, max(2, psutil.cpu_count(logical=False) or allowed))
