"""What runs on Ray Serve. `build` is the application builder that a Serve config names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build"]


def build(args: Mapping[str, Any]) -> "Application":
    """The Serve application for the `args` of a config; `docs/configuration.md` lists them."""
    # Imported here so that the engines and the settings can be used without Ray.
    from anyjev_deployments.serve.builder import application
    from anyjev_deployments.settings import parse_settings

    return application(parse_settings(args))
