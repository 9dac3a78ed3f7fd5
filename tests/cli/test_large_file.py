import asyncio
import csv
import json

import psutil
import pytest
from support.local import replaying
from support.servers import COMMAND
from support.synthetic import choice


@pytest.mark.parametrize(
    "count", [pytest.param(20_000, marks=pytest.mark.slow), pytest.param(100_000, marks=pytest.mark.long)]
)
async def test_many_rows_run_in_flat_memory_and_survive_a_kill(
    listen, simulated_path, tmp_path, record_property, count
):
    url = await listen(model=replaying(simulated_path))
    (tmp_path / "q.json").write_text(json.dumps({"q": choice(10).model_dump()}))
    (tmp_path / "in.csv").write_text("id,state\n" + "".join(f"{n},{n} {'text ' * 40}\n" for n in range(count)))
    words = f"decide --questions q.json in.csv -o out.csv --rotations 1 --concurrency 32 --url {url}"
    marker, memory = tmp_path / "out.csv.resume", []

    async def run_until(rows):
        process = await asyncio.create_subprocess_exec(COMMAND, *words.split(), cwd=tmp_path)
        while process.returncode is None:
            done = json.loads(marker.read_text())["rows"] if marker.exists() else 0
            if done >= rows:
                process.kill()
            elif 2000 < done < count / 2:
                memory.append(psutil.Process(process.pid).memory_info().rss)
            await asyncio.sleep(0.1)
        return process.returncode

    assert (await run_until(count / 2), await run_until(2 * count)) == (-9, 0)
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [int(row["id"]) for row in csv.DictReader(file) if row["q_answer"]] == list(range(count))
    record_property("MB", [memory[0] >> 20, max(memory) >> 20])
    assert max(memory) - memory[0] < 5 << 20
