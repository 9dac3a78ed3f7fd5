import re
import subprocess
import sys

from support.servers import ROOT


def test_the_engine_benchmark_runs_without_ray_and_agrees_with_a_plain_pass():
    program = "import runpy, sys; sys.modules['ray'] = None; runpy.run_module('benchmarks.engine', run_name='__main__')"
    words = [sys.executable, "-c", program, "--layers", "2", "--width", "1", "--decisions", "2", "--dtype", "float32"]
    words += ["--batch-tokens", "100", "1024"]
    output = subprocess.run(words, capture_output=True, text=True, cwd=ROOT, check=True).stdout
    assert max(map(float, re.findall(r"gap from a plain pass (\S+)", output))) < 1e-3
    assert re.findall(r"(\S+-first) .* tokens (\d+) ", output) == [("state-first", "380"), ("options-first", "76")] * 2
