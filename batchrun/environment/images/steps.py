"""A Dockerfile with every name and variable resolved: steps, each of which gives one layer."""

import msgspec

DOCKERFILE = "dockerfile:"  # before the path in a pinned name


class Step(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """FROM has an `image`, RUN has `argv`, and the rest copy `to` somewhere."""

    key: str = ""  # of it and all before it
    parent: str | None = None
    line: int = 0
    text: str = ""
    image: str | None = None  # pinned
    argv: tuple[str, ...] = ()
    stdin: str = ""
    env: dict[str, str] = {}
    workdir: str = ""
    to: str | None = None
    sources: tuple[str, ...] = ()
    content: str = ""  # their digest, if they are in the context
    source_step: str | None = None  # that they are in, if not in the context
    inline: dict[str, str] = {}  # here-documents, by name
    mode: int | None = None
    unpacks: bool = False


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    steps: dict[str, Step]
    last: str | None
    env: dict[str, str]
    workdir: str

    def needed(self) -> list[Step]:
        """The steps that the image is made of, or copies from."""
        keys = [self.last]
        for key in keys:
            if key:
                step = self.steps[key]
                keys += [each for each in (step.parent, step.source_step) if each not in keys]
        return [self.steps[key] for key in reversed(keys) if key]
