import re
from typing import get_args

from support.servers import ROOT

from anyjev_deployments.engines.servers.engine import ServerArgs
from anyjev_deployments.engines.torch.engine import TorchArgs
from anyjev_deployments.settings import Section, Settings


def names(section):
    for name, field in section.model_fields.items():
        inner = [kind for kind in (field.annotation, *get_args(field.annotation)) if isinstance(kind, type)]
        parts = [kind for kind in inner if issubclass(kind, Section)]
        yield from names(parts[0]) if parts else [name]


def test_the_reference_table_has_every_setting_and_no_other():
    rows = re.findall(r"^\| (`[^A-Z|]+`) \|", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE)
    listed = {name for row in rows for name in re.findall(r"(\w+)`", row)}
    assert listed == {*names(Settings), *names(TorchArgs), *names(ServerArgs), "autoscaling", "router_autoscaling"}


def test_every_link_between_pages_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                    page.name,
                    anchor,
                )
