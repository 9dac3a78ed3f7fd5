import os
import secrets
import shutil
import tempfile
from pathlib import Path

import pytest

from anyjev_cluster.launch.isolation import keep_local

# Before anything imports Ray or an SDK.
HOME = Path(tempfile.mkdtemp(prefix="anyjev-tests-"))
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
keep_local(HOME)
for name in [name for name in os.environ if name.startswith(("ANYJEV_", "TYPESAFE_", "OPENAI_"))]:
    del os.environ[name]
os.environ["TYPESAFE_BASE_URL"] = os.environ["OPENAI_BASE_URL"] = "http://127.0.0.1:9"
TESTS = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(TESTS), str(TESTS / "support" / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
)
os.environ["OUTSIDE_LOG"] = str(HOME / "outside.log")

pytest_plugins = ["support.fixtures"]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would skip")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"not allowed to skip: {report.longrepr}"
    return report


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)
