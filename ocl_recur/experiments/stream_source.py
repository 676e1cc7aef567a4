"""Resolution of a config's `source` to a stream."""

import hashlib
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from ocl_recur.experiments.config import StreamSpec
from ocl_recur.experiments.heldout_file import FileWithTestSet
from ocl_recur.streams import Scenario
from ocl_recur.streams.chunks import Stream
from ocl_recur.streams.files import FileStream, SavedSchema
from ocl_recur.streams.files.table import STDIN_PATH
from ocl_recur.streams.scenarios.catalog import find_bundled_scenarios, read_toml, resolve_scenario_path
from ocl_recur.streams.scenarios.spec import FileFormatSpec

FILE_OPTION_KEYS = {"label", "no_label", "concept", "time", "drop", "task", "weight", *FileFormatSpec.model_fields}
# In pixels: for the built-in network, which has one input per pixel, and for a module or backbone.
MAX_DEFAULT_IMAGE_SIDES = (32, 256)


class StreamSource:
    """The data file, image directory or scenario that `spec` refers to. Paths are relative to `base_directory`.

    If `model_accepts_images` (a module or a backbone), the default image size is larger and the time column is not used
    as a feature.
    """

    def __init__(self, spec: StreamSpec, base_directory: Path, model_accepts_images: bool = False) -> None:
        self.is_image_directory = False
        self.model_accepts_images = model_accepts_images
        self.spec = spec
        self.base_directory = base_directory
        self.path = "scenario"
        self.scenario_config: dict[str, Any] | None = spec.source if isinstance(spec.source, dict) else None
        """The scenario config, or None for a data file."""
        if isinstance(spec.source, str):
            source = os.path.expanduser(spec.source)
            self.path = source if source == STDIN_PATH or base_directory == Path.cwd() else str(base_directory / source)
            source_path = Path(self.path)
            self.is_image_directory = (
                source != STDIN_PATH and source_path.is_dir() and source not in find_bundled_scenarios()
            )
            if self.is_image_directory:
                max_side = MAX_DEFAULT_IMAGE_SIDES[model_accepts_images]
                self.scenario_config = _create_image_scenario_config(source_path, spec, max_side)
                self.base_directory = source_path
            else:
                if not (
                    source == STDIN_PATH or source_path.suffix or (source_path.exists() and not source_path.is_dir())
                ):
                    source_path = resolve_scenario_path(source)
                if source_path.suffix.lower() == ".toml":
                    self.scenario_config = {"name": source_path.stem, **read_toml(source_path)}
                    self.base_directory = source_path.parent
        if not self.is_image_directory and (spec.size or spec.grey):
            raise ValueError(f"size and grey require an image directory; got {self.name}")
        self.test_path = None if spec.test is None else base_directory / Path(spec.test).expanduser()

    def set_image_shape(self, shape: tuple[int, ...], pixel_ranges: dict[str, Any]) -> None:
        """Read the images of an image directory as a saved model had them: in `shape`, and with `pixel_ranges`."""
        if self.is_image_directory and self.scenario_config and len(shape) > 1:
            self.scenario_config["source"] |= {"size": shape[-2:], "grey": len(shape) == 2 or shape[0] == 1}
            self.scenario_config["source"] |= {"pixel_ranges": pixel_ranges} if pixel_ranges else {}

    @property
    def name(self) -> str:
        """The name of the stream in the results."""
        if self.scenario_config is not None:
            return self.spec.name or str(self.scenario_config.get("name", "scenario"))
        return self.spec.name or ("standard input" if self.path == STDIN_PATH else Path(self.path).name)

    @property
    def input_paths(self) -> list[Path]:
        """The user's files and directories that the stream reads."""
        if self.scenario_config is None:
            return [Path(self.path)]
        source = self.scenario_config["source"] if isinstance(self.scenario_config.get("source"), dict) else {}
        return [
            self.base_directory / Path(str(source[key])).expanduser() for key in ("file", "images") if key in source
        ]

    @cached_property
    def fingerprint(self) -> list[Any]:
        """A value that changes whenever the rows may have changed, independent of where the files are located."""
        digests = [hash_path(path) for path in self.input_paths]
        return digests if self.scenario_config is None else [self.scenario_config | {"description": ""}, *digests]

    @cached_property
    def test_fingerprint(self) -> str | None:
        """Like `fingerprint`, for the test set of the spec or of the scenario's source."""
        source = (self.scenario_config or {}).get("source")
        if self.test_path is None and isinstance(source, dict) and isinstance(source.get("test"), str):
            return hash_path(self.base_directory / Path(source["test"]).expanduser())
        return None if self.test_path is None else hash_path(self.test_path)

    def open_test_sets(self, stream: Stream) -> "Stream | FileWithTestSet":
        """Return the object that provides the held-out rows of `stream`, which `open` has returned."""
        return FileWithTestSet(stream, self.test_path) if isinstance(stream, FileStream) and self.test_path else stream

    def open(self, seed: int, saved_schema: SavedSchema | None = None) -> Stream:
        """Open the stream. `seed` applies to a scenario, and `saved_schema` to a data file."""
        options = self.spec.model_dump(include=FILE_OPTION_KEYS, exclude_defaults=True)
        if self.scenario_config is None:
            stream = FileStream(
                self.path, **options, precedent=saved_schema, time_is_feature=not self.model_accepts_images
            )
            self.fingerprint = [stream.table.content_digest]  # a pipe cannot be read again
            return stream
        if options:
            source_kind = "an image directory" if self.is_image_directory else "a scenario"
            raise ValueError(f"{min(options)!r} requires a data file; {self.name} is {source_kind}")
        config = self.scenario_config
        if self.test_path and isinstance(config.get("source"), dict):
            config = config | {"source": config["source"] | {"test": self.test_path.absolute()}}
        try:
            return Scenario.from_dict(config, self.base_directory, seed)
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None


def _create_image_scenario_config(directory: Path, spec: StreamSpec, max_side: int) -> dict[str, Any]:
    """Return the scenario config of an image directory, with one concept per domain.

    The default image size is that of the first image, or `max_side` if that image is larger.
    """
    from ocl_recur.streams.images import check_images, find_labelled_images, read_image

    check_images(first_paths := find_labelled_images(directory)[0][:1], ranges := dict[str, Any]())
    size = spec.size or read_image(first_paths[0], None, True, ranges).shape[1:]
    size = max_side if not isinstance(size, int) and max(size) > max_side else size
    return {"name": directory.resolve().name, "source": {"images": ".", "size": size, "grey": bool(spec.grey)}}


def hash_path(path: Path) -> str | None:
    """Return the SHA-256 of a file's bytes or of a directory's file names and bytes, or None if `path` is neither."""
    if path.is_dir():
        from ocl_recur.streams.images import find_image_files

        listing = [(str(file.relative_to(path)), hash_path(file)) for file in find_image_files(path)]
        return hashlib.sha256(repr(listing).encode()).hexdigest()
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
