"""anyjev 0.3.0, the report's own library, on transformers or on a vLLM server."""

import hashlib
import json
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
from anyjev import Decider, Question
from anyjev.backends.hf import HFBackend
from anyjev.backends.vllm import VLLMBackend
from tqdm import tqdm

from anyjev_cluster.launch.checks import bindable_port
from benchmarks.arithmetic import best_device
from benchmarks.common import MAX_PROMPT_TOKENS

_STOP, _SHARE = {"adaptive_shifts": True}, {"shared_prefix": True}
_SOONEST = _STOP | {"adaptive_min_shifts": 1, "adaptive_wave": 1}
# A wave is how many rotations it reads between tests. On transformers, only one wave's rotations share a state.
# Every row but the defaults takes all states in one call, with large batches: its best rate, at its worst latency.
SETTINGS = {
    "torch": {
        "full read, defaults": {},
        "full read, shared prefix": _SHARE,
        "certified, defaults": _STOP,
        "certified, from one rotation": _SOONEST,
        "certified, shared prefix, waves of 5": _STOP | _SHARE | {"adaptive_wave": 5},
    },
    "vllm": {
        "full read, defaults": {},
        "full read, tuned": {},
        "certified, defaults": _STOP,
        "certified, tuned": _STOP,
        "certified, from one rotation": _SOONEST,
    },
}
_DEFAULT_WIDTH = 16  # prompts in a batch, or requests at once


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
def engine(folder, args):
    if args.engine == "torch":
        yield OnTransformers(folder, args)
        return
    from anyjev_deployments.engines.vllm import DEFAULT_ARGS

    port = bindable_port("127.0.0.1", 0)
    # Without these two, the server refuses over 20 labels, or leaves out those that are not among the likeliest.
    options = {"max_logprobs": 26, "logprobs_mode": "processed_logprobs"}
    options |= {"model": str(folder), "host": "127.0.0.1", "port": port, "dtype": args.dtype}
    as_ours = {"max_model_len": MAX_PROMPT_TOKENS + 1, "generation_config": "vllm"} | DEFAULT_ARGS
    options |= as_ours | args.engine_args
    # What `vllm serve` runs. The variable adds the route that clears its cache.
    words = ["env", "VLLM_SERVER_DEV_MODE=1", sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
    for name, value in options.items():
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        words += [flag] if isinstance(value, bool) else [flag, value if isinstance(value, str) else json.dumps(value)]
    with subprocess.Popen([*words, "--disable-uvicorn-access-log"], stdout=sys.stderr) as server:
        try:
            _wait_for(server, url := f"http://127.0.0.1:{port}")
            yield OnVllm(url, folder)
        finally:
            server.terminate()


def _wait_for(server, url):
    while server.poll() is None:
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return
        time.sleep(1)
    sys.exit("vLLM's server ended as it started")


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


def rows(engine, args, question, states, calibration, kept):
    """For each setting: its name, the seconds in all, the tokens, and (latency, rotations, choice) for each state."""
    # Sorted as ours are, which is also what its `canonical_order` would do.
    asked = Question.choice(question["instructions"], sorted(question["criteria"]))
    remembering = Remembering(engine.backend, kept)
    for batch in tqdm(_batches(calibration, args.callers), "The peer reads the calibration states"):
        Decider(remembering, **_SHARE).decide_batch(batch, asked)
    remembering.save()

    for name, settings in SETTINGS[args.engine].items():
        decider, tuned = Decider(remembering, **settings), not name.endswith("defaults")
        if calibration and decider.adaptive_shifts:
            if decider.calibrate_adaptive(asked, calibration, target=args.epsilon)["threshold"] is None:
                name = name.replace("certified", "stopping without a certificate")
        elif calibration:
            decider.decide_batch(calibration, asked)  # for the same prior
        elif decider.adaptive_shifts:
            continue
        decider.backend = engine.backend
        engine.widen(tuned)
        engine.clear_cache()
        decider.decide_batch(["Warm up."], asked)
        results, before, started = [], engine.tokens(), time.monotonic()
        for batch in _batches(states, len(states) if tuned else args.callers):
            asked_at, decisions = time.monotonic(), decider.decide_batch(batch, asked)
            results += [(time.monotonic() - asked_at, d.diagnostics["permutations"], d.argmax) for d in decisions]
        yield name, time.monotonic() - started, engine.tokens() - before, results


def _batches(states, size):
    return [states[start : start + size] for start in range(0, len(states), size)]
