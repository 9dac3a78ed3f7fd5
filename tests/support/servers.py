"""Real servers in processes of their own, on loopback."""

import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import redis
import yaml

from anyjev_cluster.launch import ports
from support.local import eventually

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SMALL_MODEL = os.environ.get("TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
COMMAND = str(Path(sys.executable).with_name("anyjev-cluster"))
ROOT = Path(__file__).parents[2]
KEY, ADMIN_KEY = "user-key-4f1c", "admin-key-9b2e"
BROWSER_ARGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
VLLM_ON_A_CPU = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "2",
    "TORCH_COMPILE_DISABLE": "1",
}


def ports_of(worker, workers):
    """No two workers share one. The next thousand are for metrics, and the launcher chooses lower ones."""
    own = range(25_000 + worker, 26_000, workers)
    return itertools.cycle(random.sample(own, len(own)))


_PORTS = ports_of(
    int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")),
    int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")),
)


def free_port():
    return ports.free_port(itertools.islice(_PORTS, 100))


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed, and `make` could not get it")


class Redis:
    PASSWORD = "redis-secret-77"

    def __init__(self, folder, *options):
        self.folder, self.port = folder, free_port()
        self.url = f"redis://:{self.PASSWORD}@127.0.0.1:{self.port}"
        self.command = [
            *(program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(folder)),
            *("--requirepass", self.PASSWORD, "--appendonly", "yes", "--appendfsync", "always", "--save", "", *options),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL)
        self.client = redis.Redis.from_url(self.url)

        def answers():
            with suppress(redis.RedisError):
                return self.client.ping()

        eventually(answers, pause=0.02)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Sentinel:
    PASSWORD = "sentinel-secret-5"

    def __init__(self, folder, primary):
        self.port = free_port()
        (folder / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {self.port}\ndir {folder}\nrequirepass {self.PASSWORD}\n"
            f"user watcher on >{self.PASSWORD}2 +@all\nsentinel monitor profiles 127.0.0.1 {primary.port} 1\n"
            f"sentinel auth-pass profiles {primary.PASSWORD}\n"
            "sentinel down-after-milliseconds profiles 1200\nsentinel failover-timeout profiles 2000\n"
        )
        command = [program("redis-server"), folder / "sentinel.conf", "--sentinel"]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        self.client = redis.Redis("127.0.0.1", self.port, password=self.PASSWORD)
        sentinels = f"127.0.0.1:{free_port()},127.0.0.1:{self.port}"  # The first is down.
        login = f"sentinel_username=watcher&sentinel_password={self.PASSWORD}2"
        self.url = f"redis+sentinel://:{primary.PASSWORD}@{sentinels}/profiles?{login}"

        def knows_a_replica():
            with suppress(redis.RedisError):
                return any(one["master-link-status"] == "ok" for one in self.client.sentinel_slaves("profiles"))

        eventually(knows_a_replica)

    kill = Redis.kill


class Served:
    """`anyjev-cluster serve`, from start to its ready line."""

    def __init__(self, folder, args, *flags, env=None, command=COMMAND, cwd=None, **application):
        folder.mkdir(exist_ok=True)
        config = folder / "serve.yaml"
        config.write_text(yaml.safe_dump({"applications": [{"args": args, **application}]}))
        self.log = folder / "serve.log"
        self.command = [command, "serve", "--config", config, "--port", str(free_port()), "--data-dir", folder, *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.command,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}),
                cwd=cwd,
                start_new_session=True,
            )

        def ready():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"Ready at (http\S+?)(?: and (ray\S+?))?\. ", self.log.read_text())

        try:
            self.url, self.ray_url = eventually(ready, 400).groups()
        except BaseException:
            self.stop()
            raise

    def processes(self, naming=""):
        """Those with `naming` in their command line. One that has just ended has none."""
        children = psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []
        found = []
        for child in children:
            with suppress(psutil.NoSuchProcess):
                if naming in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def option(self, name):
        """The value that Ray gave one of its raylet's flags."""
        words = (word for process in self.processes("raylet/raylet ") for word in process.cmdline())
        return next(word.partition("=")[2] for word in words if word.startswith(f"--{name}="))

    def stop(self, how=signal.SIGTERM):
        """The processes that were left running, which are then killed."""
        children = self.processes()
        if how == signal.SIGINT:  # as a terminal sends it
            os.killpg(self.process.pid, how)
        else:
            self.process.send_signal(how)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(90)
        left = []
        for process in children:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    left.append(process.cmdline())
                    process.kill()
        self.process.kill()
        self.process.wait()
        return left
