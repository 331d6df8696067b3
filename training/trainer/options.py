"""A run's options: read from a file and flags, saved with the run, and compared when it resumes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, get_args, get_type_hints

from torch import nn

from fastcrop.training.data.labels import read_json
from fastcrop.training.recipe import Preset, Recipe
from fastcrop.training.runtime.storage import check_record
from fastcrop.training.schedule import Schedule
from fastcrop.training.weights import describe

MAX_FILE_BYTES = 2**20
_STEP_BATCH = ("schedule.batch_size", "schedule.accumulation", "processes")
_PRODUCT = "batch_size x accumulation x processes"
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", tuple: "a list"}


def configure(
    kind: type[Recipe], root: Path, preset: Preset, file: Path | None, flags: Mapping[str, Any]
) -> tuple[Recipe, Schedule]:
    """The preset, changed by the file and then by the flags.

    A flag that is not None replaces the field of its name in the configuration, schedule or recipe.
    """
    config, schedule, settings = preset.config, preset.schedule, dict(preset.settings)
    if file is not None:
        options, saved_by_a_run = _read(file)
        if saved_by_a_run:  # what it lacks did not exist yet, and a field's default is how things were then
            config, schedule, settings = type(config)(), Schedule(), {}
        try:
            _check(options, {"model": {}, "schedule": {}, "recipe": {}, "inputs": {}, "processes": 1}, "")
            model = _check(options.get("model", {}), {"architecture": "", "config": {}}, "model.")
            config = _changed(config, model.get("config", {}), "model.config.")
            schedule = _changed(schedule, options.get("schedule", {}), "schedule.")
            settings = settings | _settings(kind, options.get("recipe", {}))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{file}: {error}") from error

    def given(target: Any) -> dict[str, Any]:
        return {f.name: flags[f.name] for f in fields(target) if flags.get(f.name) is not None}

    schedule = replace(schedule, **given(schedule))
    return kind(root, replace(config, **given(config)), **settings | given(kind)), schedule


class RunOptions:
    """What makes a run the run that it is."""

    def __init__(self, recipe: Recipe, model: nn.Module, schedule: Schedule, processes: int) -> None:
        (defaults, _), config = _own_fields(type(recipe)), type(model.config)
        self.record = {
            "model": describe(model),
            "schedule": asdict(schedule),
            "recipe": {name: getattr(recipe, name) for name in defaults},
            "inputs": recipe.inputs(),
            "processes": processes,
        }
        self._defaults = {
            "model": {"config": asdict(config())},  # type: ignore[call-overload]
            "schedule": asdict(Schedule()),
            "recipe": defaults,
            "processes": 1,
        }

    def differences(self, saved: Mapping[str, Any]) -> list[str]:
        """An option that an older run lacks counts as its default."""
        old, new = self._comparable(saved), self._comparable(self.record)
        return [f"{k} was {old.get(k)}, now {new.get(k)}" for k in old | new if old.get(k) != new.get(k)]

    def _comparable(self, record: Mapping[str, Any]) -> dict[str, Any]:
        defaults, given = (dict(_flatten(json.loads(json.dumps(r)))) for r in (self._defaults, record))
        flat = defaults | given
        batch, passes, processes = (flat.pop(name) for name in _STEP_BATCH)  # only their product matters
        return flat | {_PRODUCT: batch * passes * processes}


def remedy(differences: Sequence[str], options_file: Path) -> str:
    """What would make this the saved run again."""
    if any(difference.startswith("inputs.") for difference in differences):
        return "give the data and starting weights that it began with, unchanged"
    if all(difference.startswith(_PRODUCT) for difference in differences):
        return "keep that product as it was"
    return f"repeat its options, as --options {options_file} does"


def _own_fields(kind: type[Recipe]) -> tuple[dict[str, Any], list[str]]:
    """A recipe's settings with their defaults, and the names of its paths."""
    own, types = fields(kind)[len(fields(Recipe)) :], get_type_hints(kind)
    paths = [field.name for field in own if Path in (types[field.name], *get_args(types[field.name]))]
    return {field.name: field.default for field in own if field.name not in paths}, paths


def _settings(kind: type[Recipe], given: Mapping[str, Any]) -> dict[str, Any]:
    defaults, paths = _own_fields(kind)
    given = _check(given, defaults | dict.fromkeys(paths, ""), "recipe.")
    return {name: Path(value).expanduser() if name in paths else value for name, value in given.items()}


def _read(file: Path) -> tuple[dict[str, Any], bool]:
    options = read_json(file, MAX_FILE_BYTES)
    if not isinstance(options, dict):
        raise ValueError(f'{file}: expected an object such as {{"schedule": {{"epochs": 10}}}}')
    return (check_record("options", options, file), True) if "format" in options else (options, False)


def _changed(target: Any, changes: Mapping[str, Any], prefix: str) -> Any:
    current = {field.name: getattr(target, field.name) for field in fields(target)}
    changes = _check(changes, current, prefix)
    for name, value in changes.items():
        if is_dataclass(current[name]) and isinstance(value, dict):
            changes[name] = _changed(current[name], value, f"{prefix}{name}.")
        elif is_dataclass(current[name]) and not isinstance(value, str | None):
            raise ValueError(f"{prefix}{name} must be an object or a name, got {value!r:.80}")
    return replace(target, **changes)


def _check(given: Mapping[str, Any], known: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """`given`, if each name is known and its value is of the known value's kind."""
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"there is no option {prefix + name!r}; choose from {', '.join(known)}")
        kind = type(known[name])
        accepted = {float: (float, int), tuple: (list,)}.get(kind, (kind,))
        if (kind in _KINDS or kind is dict) and type(value) not in accepted:
            raise ValueError(f"{prefix}{name} must be {_KINDS.get(kind, 'an object')}, got {value!r:.80}")
        if kind is tuple and known[name] and any(type(item) is not type(known[name][0]) for item in value):
            raise ValueError(
                f"{prefix}{name} must be a list like {json.dumps(known[name])}, got {value!r:.80}"
            )
    return dict(given)


def _flatten(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
