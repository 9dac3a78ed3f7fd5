"""A file of profiles: one JSON object, or one on each line."""

from pathlib import Path

from anyjev_cluster.files.text import open_text
from anyjev_cluster.terminal import say
from anyjev_core.errors import FormatError
from anyjev_core.profile import Profile


def read_profiles(path: Path) -> list[Profile]:
    with open_text(path, str(path)) as file:
        text = file.read()
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not lines:
        say(f"{path} is empty.")
    one_a_line = all(line.startswith("{") and line.endswith("}") for line in lines)
    try:
        return [Profile.from_json(record) for record in (lines if one_a_line else [text])]
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None


def read_profile(path: Path) -> Profile:
    if len(profiles := read_profiles(path)) != 1:
        raise FormatError(f"{path} holds {len(profiles)} profiles; export the one that is meant, by its key")
    return profiles[0]
