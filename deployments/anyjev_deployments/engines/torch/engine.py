"""The engine for machines without vLLM: transformers on a CPU, a CUDA GPU or an Apple GPU."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import Field, StrictBool
from transformers import AutoModelForCausalLM

from anyjev_core.api.errors import EngineError, SetupError
from anyjev_core.api.requests import Priority
from anyjev_deployments.engines.language_model import FLOAT32_HEAD, LanguageModelEngine
from anyjev_deployments.engines.priority import PriorityClock
from anyjev_deployments.engines.torch.cores import usable_cores
from anyjev_deployments.engines.torch.cpu_kernels import keep_freed_memory, use_cpu_kernels
from anyjev_deployments.engines.torch.last_layer import Float32Head
from anyjev_deployments.engines.torch.packed_attention import packing_is_exact
from anyjev_deployments.engines.torch.passes import Job, PackedPasses, PlainPasses
from anyjev_deployments.prompts.builder import Prompt
from anyjev_deployments.settings import DEFAULT_MODEL, ModelSettings, Section, parse_section
from anyjev_deployments.shards import Outcome

_MOST_JOBS_IN_A_PASS = 256  # bounds the logits, which take a vocabulary's worth of floats for each


class TorchArgs(Section):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    threads: int | None = Field(default=None, ge=1)
    batch_tokens: int | None = Field(default=None, ge=1)
    cpu_kernels: Literal["onednn", "int8", "plain"] = "onednn"
    cache_mib: int = Field(default=1024, ge=0)
    trust_remote_code: StrictBool = False


@dataclass(slots=True)
class _QueueEntry:
    answer: asyncio.Future[Outcome]
    priority: Priority
    arrival: int
    due: int | None = None


class TorchEngine(LanguageModelEngine):
    """Prompts of all calls wait in one queue. A thread runs one pass at a time over the front of it, so
    cancelled work is dropped between passes, and a short prompt need not wait for the end of a long one."""

    def __init__(self, settings: ModelSettings) -> None:
        args = parse_section(TorchArgs, settings.engine_args, "engine_args")
        if settings.model == DEFAULT_MODEL and not settings.max_prompt_tokens:
            # The prefix cache holds a longest prompt, at 160 KiB a token, and the whole must fit a machine of 16 GB.
            settings = settings.model_copy(update={"max_prompt_tokens": 8000})
        super().__init__(settings)
        device = _best_device() if args.device == "auto" else args.device
        # Most CPUs have no bfloat16 arithmetic, and emulate it several times slower than float32.
        dtype = "float32" if settings.dtype == "auto" and device == "cpu" else settings.dtype
        model: Any = self.load(AutoModelForCausalLM, dtype=dtype)
        self.model = model = model.to(device).eval()
        batch_tokens = args.batch_tokens or (1024 if device == "cpu" else 8192)
        if args.cpu_kernels == "int8" and (device, model.dtype) != ("cpu", torch.float32):
            raise SetupError("bad configuration: engine_args.cpu_kernels: int8 needs a CPU and dtype float32")
        if device == "cpu" and args.cpu_kernels != "plain":
            use_cpu_kernels(model, int8=args.cpu_kernels == "int8")
        if device == "cpu":
            keep_freed_memory()
        self.passes: PackedPasses | PlainPasses
        if packing_is_exact(model.config, self.max_prompt_tokens):
            self.passes = PackedPasses(model, self.max_prompt_tokens, batch_tokens, args.cache_mib << 20)
        else:
            self.passes = PlainPasses(model)
        stored = (getattr(self.config, "quantization_config", None) or {}).get("quant_method")
        quantization = "int8-dynamic" if args.cpu_kernels == "int8" else stored
        if settings.head_dtype == "float32" and model.dtype != torch.float32:
            model.set_output_embeddings(Float32Head(model.get_output_embeddings()))
            quantization = f"{quantization},{FLOAT32_HEAD}" if quantization else FLOAT32_HEAD
        self._on_gpu = device != "cpu"
        self.card = self.make_card(model.dtype, quantization, batch_tokens, self._on_gpu)
        # Ray limits a worker to one thread unless it is told otherwise.
        threads = args.threads or max(1, usable_cores() // settings.replicas)
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,))
        self._queue: dict[Job, _QueueEntry] = {}
        self._clock, self._computed_tokens = PriorityClock(batch_tokens), 0
        self._worker: asyncio.Task[None] | None = None

    async def score(self, prompts: Sequence[Prompt], priority: Priority) -> list[Outcome]:
        loop, arrival = asyncio.get_running_loop(), self._clock.arrival(priority)
        jobs = {Job(prompt): _QueueEntry(loop.create_future(), priority, arrival) for prompt in prompts}
        self._queue.update(jobs)
        if self._worker is None or self._worker.done():
            self._worker = loop.create_task(self._work())
        try:
            return await asyncio.gather(*(entry.answer for entry in jobs.values()))
        finally:
            for job in jobs:
                self._queue.pop(job, None)

    async def _work(self) -> None:
        while jobs := self._next_jobs():
            failure, before = None, [(job.computed_tokens, self._queue[job]) for job in jobs]
            try:
                await asyncio.get_running_loop().run_in_executor(self._thread, self.passes.run, jobs)
            except Exception as error:
                failure = EngineError(f"the forward pass failed: {type(error).__name__}: {error}")
            for job, (had, entry) in zip(jobs, before, strict=True):
                self._computed_tokens += job.computed_tokens - had
                self._clock.computed(entry.priority, job.computed_tokens - had)
                # A failure falls on the jobs that were in the pass, and always on the first, so the queue moves.
                outcome = job.reading or (failure if job.computed_tokens > had or job is jobs[0] else None)
                if outcome and self._queue.pop(job, None) and not entry.answer.done():
                    entry.answer.set_result(outcome)

    def _next_jobs(self) -> list[Job]:
        """Soonest due first. One is due when it would end if it ran alone from its arrival, so none waits for ever.

        Batch jobs that still yield come after all others. Only between passes, which change the cache.
        """
        places: dict[Job, tuple[bool, int]] = {}
        for job, entry in self._queue.items():
            if entry.due is None:
                entry.due = self._computed_tokens + self._whole_passes(job)
            places[job] = (entry.arrival > self._clock.now, entry.due)
        jobs = sorted(places, key=places.__getitem__)[:_MOST_JOBS_IN_A_PASS]
        # A GPU would waste a short pass. On a CPU, filling one only makes live work wait for the filling.
        return jobs if self._on_gpu else [job for job in jobs if not places[job][0]] or jobs

    def _whole_passes(self, job: Job) -> int:
        """Its tokens, rounded down so that short prompts keep their order, and each call ends before the next."""
        return self.passes.uncached_tokens(job.prompt) // self.card.batch_tokens * self.card.batch_tokens

    async def check_health(self) -> None:
        """The model lives in this process, and a failed pass is reported to its callers."""

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        super().close()


def _best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"
