"""anyjev 0.3.0, the report's own library, on transformers or on a vLLM server."""

import hashlib
import json
import re
import subprocess
import sys
import time
import urllib.request
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from anyjev import Decider, Question
from anyjev.backends.hf import HFBackend
from anyjev.backends.vllm import VLLMBackend
from anyjev.readout import build_prompt
from tqdm import tqdm

from anyjev_cluster.launch.ports import free_port
from anyjev_core.reading.readout import Floats
from anyjev_core.reading.trace import Trace
from benchmarks.support.arithmetic import best_device
from benchmarks.support.command_line import MAX_PROMPT_TOKENS
from benchmarks.support.scripted import scripted_values
from benchmarks.support.serving import wait_for
from benchmarks.support.timing import Decision, Row, Timing, timed
from benchmarks.support.workloads import RandomWeights, Workload

_SHARE = {"shared_prefix": True}
_SOONEST = {"adaptive_wave": 1}  # Letting it stop after one rotation raises its threshold, and costs it more.
# What is tried beside its defaults. A wave is how many rotations it reads between tests, and on transformers only one
# wave's rotations share a state. These take all states in one call: its best rate, at its worst latency.
_TUNED: dict[str, dict[str, dict[str, dict[str, Any]]]] = {
    "torch": {
        "one-read": {"tuned": {}},
        "full-read": {"shared prefix": _SHARE},
        "certified": {
            "waves of 1": _SOONEST,
            "shared prefix": _SHARE,
            "shared prefix, waves of 3": _SHARE | {"adaptive_wave": 3},
        },
        "long-states": {"shared prefix, waves of 4": _SHARE | {"adaptive_wave": 4}},
    },
    "vllm": {
        "one-read": {"tuned": {}},
        "full-read": {"tuned": {}},
        "certified": {"tuned": {}, "waves of 1": _SOONEST},
        "long-states": {"waves of 1": _SOONEST},
        "fp8": {"tuned": {}, "waves of 1": _SOONEST},
    },
}
_READING: dict[str | int, dict[str, Any]] = {"auto": {"adaptive_shifts": True}, "all": {}, 1: {"level": "raw"}}
_DEFAULT_WIDTH = 16  # prompts in a batch, or requests at once


def prompt_words() -> list[str]:
    prompt = build_prompt("state", Question.choice("question", ["one", "two"]), [0, 1])
    return [prompt.system, prompt.user]


class OnTransformers:
    def __init__(self, folder, args):
        self.backend, self._tokens = HFBackend(str(folder), device=best_device(), dtype=args.dtype), []
        embeddings = self.backend.model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, ids: self._tokens.append(ids[0].numel()))

    def tokens(self):
        return sum(self._tokens)

    def clear_cache(self):
        """It keeps nothing between calls."""

    def widen(self, tuned):
        # A CPU is already saturated by the default.
        self.backend.batch_size = 128 if tuned and best_device() == "cuda" else _DEFAULT_WIDTH


class OnVllm:
    def __init__(self, url, folder):
        self._url = url
        self.backend = VLLMBackend(url, str(folder), timeout=3600)

    def widen(self, tuned):
        self.backend.workers = 256 if tuned else _DEFAULT_WIDTH

    def tokens(self):
        with urllib.request.urlopen(f"{self._url}/metrics") as response:
            counts = dict(re.findall(r"^vllm:prefix_cache_(\w+)_total\S* (\S+)", response.read().decode(), re.M))
        return float(counts["queries"]) - float(counts["hits"])

    def clear_cache(self):
        with urllib.request.urlopen(f"{self._url}/reset_prefix_cache", b"") as response:
            if not json.loads(response.read() or "{}").get("success", True):
                sys.exit("vLLM did not clear its cache")


@contextmanager
def engine(folder, args, engine_args):
    if args.engine == "torch":
        yield OnTransformers(folder, args)
        return
    port = free_port()
    # Without these two, the server refuses over 20 labels, or leaves out those that are not among the likeliest.
    options = {"max_logprobs": 26, "logprobs_mode": "processed_logprobs"}
    options |= {"host": "127.0.0.1", "port": port, "dtype": args.dtype, "enable_prefix_caching": True}
    options |= {"max_model_len": MAX_PROMPT_TOKENS + 1, "generation_config": "vllm"} | engine_args
    # The variable adds the route that clears its cache.
    words = ["env", "VLLM_SERVER_DEV_MODE=1", sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder)]
    for name, value in options.items():
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        words += [flag] if isinstance(value, bool) else [flag, value if isinstance(value, str) else json.dumps(value)]
    with subprocess.Popen([*words, "--disable-uvicorn-access-log"], stdout=sys.stderr) as server:
        try:
            wait_for(server, (url := f"http://127.0.0.1:{port}") + "/health")
            yield OnVllm(url, folder)
        finally:
            server.terminate()


class Remembering:
    """A backend for calibrating, which is not timed. It reads each prompt once for all settings and all runs."""

    def __init__(self, backend, path):
        self._backend, self._path = backend, path
        self.tokenizer, self.name = backend.tokenizer, backend.name
        self._known = dict(np.load(path)) if path.exists() else {}

    def next_token_logprobs(self, prompts, token_ids):
        if any(_digest(prompt) not in self._known for prompt in prompts):
            self._learn(prompts, self._backend.next_token_logprobs(prompts, token_ids))
        return [self._known[_digest(prompt)] for prompt in prompts]

    def score_shared(self, groups, token_ids):
        prompts = [[prefix + suffix for suffix in suffixes] for prefix, suffixes in groups]
        unknown = any(_digest(prompt) not in self._known for group in prompts for prompt in group)
        if unknown and hasattr(self._backend, "score_shared"):
            for group, values in zip(prompts, self._backend.score_shared(groups, token_ids), strict=True):
                self._learn(group, values)
        return [self.next_token_logprobs(g, [ids] * len(g)) for g, ids in zip(prompts, token_ids, strict=True)]

    def save(self):
        np.savez(self._path, **self._known)

    def _learn(self, prompts, values):
        self._known.update(zip(map(_digest, prompts), values, strict=True))


def _digest(prompt):
    return hashlib.sha256(prompt.encode()).hexdigest()


class Scripted:
    """A backend that does its work and then answers with the trace's values. Without `works` it only answers."""

    def __init__(self, backend: Any, trace: Trace, works: bool) -> None:
        self._backend, self._trace, self._works = backend, trace, works
        self._rotation_of = {option: rotation for rotation, option in enumerate(trace.options)}
        self.tokenizer, self.name = backend.tokenizer, backend.name
        if works and hasattr(backend, "score_shared"):  # The library looks for this method.
            self.score_shared = self._score_shared

    def next_token_logprobs(self, prompts: Sequence[str], token_ids: Any) -> list[Floats]:
        if self._works:
            self._backend.next_token_logprobs(prompts, token_ids)
        return list(map(self._values, prompts))

    def _score_shared(self, groups: Sequence[tuple[str, Sequence[str]]], token_ids: Any) -> list[list[Floats]]:
        self._backend.score_shared(groups, token_ids)
        return [[self._values(prefix + suffix) for suffix in suffixes] for prefix, suffixes in groups]

    def _values(self, prompt: str) -> Floats:
        """By printed position. The option that is printed first tells the rotation."""
        state, first = (prompt.partition(lead)[2].partition("\n")[0] for lead in ("State:\n", "\nA. "))
        rotation = self._rotation_of[first]
        return np.roll(scripted_values(self._trace, state, rotation), -rotation).astype(np.float64)


def timings(args: Namespace, workload: Workload, rows: Sequence[Row]) -> Iterator[tuple[str, Timing]]:
    # Sorted as ours are, which is also what its `canonical_order` would do.
    asked = Question.choice(workload.question["instructions"] or "Which?", sorted(workload.question["criteria"]))
    for _, (first, *others) in groupby([row for row in rows if row.name in _TUNED[args.engine]], lambda row: row.fp8):
        engine_args = first.engine_args(args.engine_args)
        with engine(workload.folder, args, engine_args) as running:
            calibrating, backend = _backends(running.backend, workload, asked, engine_args, args.callers)
            for row in (first, *others):
                for name, settings in {"defaults": {}, **_TUNED[args.engine][row.name]}.items():
                    tuned, decider = name != "defaults", Decider(calibrating, **_READING[row.rotations], **settings)
                    certified = _calibrate(decider, asked, workload.calibration, args.epsilon)
                    decider.backend = backend
                    running.widen(tuned)
                    running.clear_cache()
                    spare, states = workload.states(row)
                    ask = partial(_ask, decider, asked, certified, len(states) if tuned else args.callers)
                    yield f"{row.name}, {name}", timed(ask, ask, running.tokens, spare, states)


def _backends(
    backend: Any, workload: Workload, asked: Question, engine_args: dict[str, Any], batch_size: int
) -> tuple[Any, Any]:
    """One for calibrating, and one to time."""
    if isinstance(workload, RandomWeights):
        return Scripted(backend, workload.trace, works=False), Scripted(backend, workload.trace, works=True)
    remembering = Remembering(backend, workload.kept("peer", engine_args))
    for batch in tqdm(_batches(workload.calibration, batch_size), "The peer reads the calibration states"):
        Decider(remembering, **_SHARE).decide_batch(batch, asked)
    remembering.save()
    return remembering, backend


def _calibrate(decider: Decider, asked: Question, states: Sequence[str], epsilon: float) -> bool:
    """Whether it earned a certificate. One that stops early does so without one too, at a fixed threshold."""
    if decider.adaptive_shifts:
        return decider.calibrate_adaptive(asked, states, target=epsilon)["threshold"] is not None
    if states and decider.level != "raw":
        decider.decide_batch(states, asked)  # for the same prior
    return False


def _ask(decider: Decider, asked: Question, certified: bool, size: int, states: Sequence[str]) -> list[Decision]:
    results = []
    for batch in _batches(states, size):
        asked_at, decisions = time.monotonic(), decider.decide_batch(batch, asked)
        seconds = time.monotonic() - asked_at
        results += [Decision(seconds, d.diagnostics["permutations"], d.argmax, certified) for d in decisions]
    return results


def _batches(states, size):
    return [states[start : start + size] for start in range(0, len(states), size)]
