"""LeRobot's datasets, v2 and v3: tables whose columns have fixed names. Their cameras are not read."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding, listed
from stitchrl.data.readers import arrays, damage, layouts, roles
from stitchrl.data.readers.rows import Rows
from stitchrl.errors import StitchError

COLUMNS = {"time": "frame_index", "timeout": "next.truncated"}  # its other roles have usual names


class Info(BaseModel):
    """What is used of meta/info.json."""

    codebase_version: str = ""
    total_frames: int = 0
    total_tasks: int = 1
    features: dict[str, dict[str, Any]] = {}


def recognises(folder: Path) -> bool:
    has_meta = any((folder / "meta" / name).exists() for name in ("info.json", "episodes.jsonl", "episodes"))
    return has_meta and any(folder.glob("data/chunk-*/*.parquet"))


def read(folder: Path, options: Options) -> Rows:
    from stitchrl.data.readers import arrow
    from stitchrl.data.tables import reader

    files, described = sorted(folder.glob("data/*/*.parquet"), key=layouts.natural), folder / "meta/info.json"
    with damage.reading(described):
        info = Info.model_validate(json.loads(described.read_bytes()) if described.exists() else {})
    for file in files:
        damage.refuse_other_kinds(file)
    schema = arrow.scan(files[0]).collect_schema()
    numbers = [name for name, kind in schema.items() if _holds_numbers(kind)]
    usual: dict[str, Any] = {option: name for option, name in COLUMNS.items() if name in schema}
    usual["observations"] = [n for n in numbers if n.startswith("observation.")] or roles.usual(
        "observations", numbers
    )
    usual["actions"] = roles.usual("actions", numbers) or [
        name for name in numbers if name.startswith("action.")
    ]
    options = replace(
        options, **{key: usual[key] for key in usual if getattr(options, key) is None and usual[key]}
    )
    if not options.observations:
        raise StitchError(
            f"{folder} observes only through cameras, and LeRobot's videos and images are not read."
        )
    if options.reward is None and not roles.usual("reward", numbers):
        raise arrays.no_rewards(folder, list(schema))

    rows = reader.read_files(files, options)
    rows.format = f"LeRobot {info.codebase_version}".strip()
    cameras = [name for name, feature in info.features.items() if feature.get("dtype") in ("video", "image")]
    if cameras := cameras or [name for name in ("videos", "images") if (folder / name).is_dir()]:
        rows.columns |= dict.fromkeys(cameras, "not used")
        message = f"Cameras are not read ({listed(cameras)}). The policy will not know what only they show."
        rows.findings.append(Finding("unused_cameras", message))
    if info.total_tasks > 1 and rows.columns.get("task_index") == "not used":
        message = (
            f"The log has {info.total_tasks:,} tasks, and the policy is not told which is asked for. Add "
            "task_index to --observations, with --categorical task_index."
        )
        rows.findings.append(Finding("several_tasks", message))
    if (found := len(rows.rewards) + sum(rows.other_rows.values())) < info.total_frames:
        message = f"The folder has {found:,} of the {info.total_frames:,} steps that meta/info.json lists."
        rows.findings.append(Finding("unfinished_log", message))
    return rows


def _holds_numbers(kind: Any) -> bool:
    while hasattr(kind, "inner") or hasattr(kind, "ext_storage"):
        kind = kind.inner if hasattr(kind, "inner") else kind.ext_storage()
    return bool(kind.is_numeric()) or kind.to_python() is bool
