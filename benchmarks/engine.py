"""The torch engine's passes alone, on random weights in the shape of Qwen2.5-7B. It needs no Ray and no download.

    pip install torch transformers pydantic cachetools scipy
    PYTHONPATH=deployments python -m benchmarks.engine [--layers 4]

The prompts are random tokens in the lengths of an 18-option question about a short state.
"""

import random
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from anyjev_deployments.engines.torch.cpu_kernels import keep_freed_memory, use_cpu_kernels
from anyjev_deployments.engines.torch.passes import Job, PackedPasses, PlainPasses
from anyjev_deployments.prompts.builder import Prompt
from benchmarks.support.arithmetic import best_device, flops_a_token, matrix_flops
from benchmarks.support.command_line import parser_of, report

OPTIONS, OPENING, QUESTION, STATE, OPTION_LINES, ENDING = 18, 30, 20, 12, 80, 7  # all but the first in tokens


class Prompts:
    def __init__(self, vocabulary):
        self._rng, self._vocabulary = random.Random(0), range(vocabulary)
        self._opening, self._question, self._ending = map(self._tokens, (OPENING, QUESTION, ENDING))
        self._options = [self._tokens(OPTION_LINES) for _ in range(OPTIONS)]

    def of_a_new_state(self, layout, rotations):
        state = self._tokens(STATE)
        for options in self._options[:rotations]:
            if layout == "state-first":
                segments = (self._opening, state, self._question, options + self._ending)
            else:
                segments = (self._opening, self._question + options, state + self._ending)
            yield Prompt(segments, tuple((label,) for label in range(OPTIONS)))

    def _tokens(self, count):
        return tuple(self._rng.choices(self._vocabulary, k=count))


def read(passes, prompts):
    waiting = jobs = list(map(Job, prompts))
    while waiting := [job for job in waiting if job.reading is None]:
        passes.run(waiting[:256])
    return [job.reading for job in jobs]


def main():
    device = best_device()
    on_gpu = device == "cuda"
    parser = parser_of(__doc__)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--width", type=int, default=28, help="in attention heads of 128; all else shrinks with it")
    parser.add_argument("--dtype", default="bfloat16" if on_gpu else "float32")
    parser.add_argument("--int8", action="store_true", help="on a CPU")
    parser.add_argument("--batch-tokens", type=int, nargs="+", default=[8192 if on_gpu else 1024])
    parser.add_argument("--decisions", type=int, default=256 if on_gpu else 4)
    parser.add_argument("--rotations", type=int, default=4, help="for each decision")
    args = parser.parse_args()
    config = Qwen2Config(
        num_hidden_layers=args.layers,
        hidden_size=128 * args.width,
        intermediate_size=18_944 * args.width // 28,
        vocab_size=152_064 * args.width // 28,
        num_attention_heads=args.width,
        num_key_value_heads=4 if args.width % 4 == 0 else 1,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=args.dtype).eval()
    peak, prompts = matrix_flops(model.dtype), Prompts(config.vocab_size)
    samples = list(prompts.of_a_new_state("state-first", 2))
    plain = [reading.logprobs for reading in read(PlainPasses(model), samples)]
    if device == "cpu":
        use_cpu_kernels(model, args.int8 and model.dtype == torch.float32)
        keep_freed_memory()
    report(torch.cuda.get_device_name() if on_gpu else "CPU", {"matrix GFLOP/s": peak / 1e9})

    for batch_tokens in args.batch_tokens:
        passes = PackedPasses(model, 4096, batch_tokens, cache_bytes=1 << 30)
        gap = np.abs(np.subtract(plain, [reading.logprobs for reading in read(passes, samples)])).max()
        report(f"passes of {batch_tokens} tokens", {"largest gap from a plain pass": float(gap)})
        for layout in ("state-first", "options-first"):
            read(passes, prompts.of_a_new_state(layout, args.rotations))  # caches what all requests share
            batch = [p for _ in range(args.decisions) for p in prompts.of_a_new_state(layout, args.rotations)]
            started = time.perf_counter()
            tokens = sum(reading.computed_tokens for reading in read(passes, batch))
            seconds = time.perf_counter() - started
            figures = {
                "decisions/s": args.decisions / seconds,
                "tokens": tokens / args.decisions,
                "tokens/s": tokens / seconds,
                "of matrix throughput": f"{tokens / seconds * flops_a_token(config, True) / peak:.0%}",
            }
            report(f"  {layout}", figures)


if __name__ == "__main__":
    main()
