"""Named arrays, flat or by episode, from any file or from memory."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stitchrl.data.options import TABLE_OPTIONS, Options
from stitchrl.data.origin import Finding, Places, listed
from stitchrl.data.readers import layouts, memory, roles, stored
from stitchrl.data.readers.encoding import as_array, check_images
from stitchrl.data.readers.layouts import ArrayLayout
from stitchrl.data.readers.rows import FIELDS, Rows, concatenate, final_rows, last_rows
from stitchrl.errors import StitchError

NEEDED = ("observations", "actions", "reward")


def read(content: Any, source: str, format: str, options: Options) -> Rows:
    """Read only the arrays that have a role, once they are known to fit in memory."""
    options.refuse(("time", "decimal", "time_format", *TABLE_OPTIONS), source)
    layout = layouts.arrange(content, source, options)
    everything = list(dict.fromkeys(name for piece in layout.pieces for name in piece))
    found, expression = _assign(layout, everything, source, options)
    first = layout.pieces[0]
    check_images({name: first.get(name) for name in found["observations"]}, source, options)
    uses = roles.describe(found, [*everything, *layout.outside])
    inputs = expression.columns if expression else []
    uses |= {name: "in the reward" for name in inputs if uses[name] == "not used"}
    values = [piece.get(name) for piece in layout.pieces for name in uses if uses[name] != "not used"]
    memory.Budget(source).take(sum(value.nbytes for value in values if isinstance(value, stored.StoredArray)))

    lengths = np.array([stored.length(piece.get(found["actions"][0])) or 0 for piece in layout.pieces])
    fields: dict[str, Any] = {"last": last_rows(lengths)} if layout.by_episode else {}
    for role, used in found.items():
        arrays = [_column(layout, name, role, lengths, source) for name in used]
        if role.endswith("observations") and (len(used) > 1 or "/" in used[0]):
            roles.check_next(found, source)
            fields[role] = dict(zip(map(roles.part_name, found["observations"]), arrays, strict=True))
        elif role == "actions" and (len(used) > 1 or "/" in used[0]):
            parts = [name.partition("/")[2] or name for name in used]
            fields[role] = dict(zip(parts if len(set(parts)) == len(used) else used, arrays, strict=True))
        else:
            fields[FIELDS.get(role, role)] = np.column_stack(arrays) if len(used) > 1 else arrays[0]
    if expression:
        columns = {name: _column(layout, name, "reward", lengths, source) for name in inputs}
        rewards = expression({name: c.ravel() if c.size == len(c) else c for name, c in columns.items()})
        fields["rewards"] = np.repeat(rewards, 1 if inputs else lengths.sum())
    if layout.by_episode:
        seen = [stored.length(piece[found["observations"][0]]) for piece in layout.pieces]
        fields["has_final"] = final_rows(lengths, seen)
    if (episode := fields.pop("episode", None)) is not None and not layout.by_episode:
        fields["last"] = _ends_of(episode, source)
    if unused := [
        n for n, use in uses.items() if use == "not used" and not n.startswith(("info", "metadata"))
    ]:
        layout.findings.append(Finding("unused_columns", f"These are not used: {listed(unused)}.", "note"))
    return Rows(
        places=Places.count(source, len(fields["rewards"])),
        format=layout.tool or (f"{format}, by episode" if layout.by_episode else format),
        names={FIELDS.get(role, role): used[0] for role, used in found.items()},
        columns=uses,
        discrete=layout.discrete,
        categories=layout.categories,
        other_rows=layout.other_rows,
        findings=layout.findings,
        reward_expression=expression and expression.text,
        **fields,
    )


def _assign(
    layout: ArrayLayout, everything: list[str], source: str, options: Options
) -> tuple[roles.Roles, Any]:
    """The arrays of each role, and the expression that computes the reward, if one does."""
    with_rows = {name for piece in layout.pieces for name in stored.with_rows(piece)}
    if layout.by_episode:  # where a flag may be one value
        with_rows |= {name for role in roles.FLAGS for name in layouts.named(role, everything, options)}
    names, expression = [name for name in everything if name in with_rows], None
    if callable(options.reward):
        raise StitchError(f"A reward function needs a table, which {source} is not. Use an expression.")
    if options.reward and options.reward not in names:
        from stitchrl.data.tables import reward

        if not reward.names_column(options.reward, names):
            expression, options = (
                reward.Expression(options.reward, names, source),
                replace(options, reward=""),
            )
    found = roles.assign(names, options, source)
    found.pop("time", None)
    for role in ("observations", "actions"):
        roles.need(found, role, names, source)
    if not (expression or "reward" in found):
        raise no_rewards(source, names)
    then = {name.partition("/")[2]: name for name in found.get("next_observations", ())}
    parts = [name.partition("/")[2] for name in found["observations"]]
    if options.next_observations is None and all(parts) and set(parts) <= set(then):
        found["next_observations"] = [then[part] for part in parts]
    for role in set(found) - {*NEEDED, *roles.FLAGS}:
        if any(name not in piece for piece in layout.pieces for name in found[role]):
            del found[role]
    return found, expression


def no_rewards(source: object, names: list[str]) -> StitchError:
    return StitchError(
        f"{source} has no rewards by a usual name. Name them with --reward, or pass --reward 0 and --algo bc to "
        f"imitate demonstrations. It holds: {listed(names)}."
    )


def _column(layout: ArrayLayout, name: str, role: str, lengths: NDArray[Any], source: str) -> NDArray[Any]:
    if not layout.by_episode:
        return as_array(stored.read(layout.pieces[0][name]), f"values of {name!r} in {source}")
    pieces = []
    for index, (episode, length) in enumerate(zip(layout.pieces, lengths, strict=True)):
        if name not in episode and role not in roles.FLAGS:
            raise StitchError(f"{source}, episode {index}: {name!r} is missing.")
        value = stored.read(episode.get(name, False))
        if role in roles.FLAGS and stored.length(value) is None:
            value = (np.arange(length) == length - 1) * value
        piece = as_array(value, f"values of {name!r} in episode {index} of {source}")
        if len(piece) - length not in ((0, 1) if role in ("observations", "action_masks") else (0,)):
            raise StitchError(
                f"{source}, episode {index}: {name!r} has length {len(piece)} for {length} actions."
            )
        if length:
            pieces.append(piece if role == "observations" else piece[:length])
    if not pieces:
        raise StitchError(f"{source} has no steps.")
    return concatenate(pieces, f"values of {name!r} in {source}")


def _ends_of(episodes: NDArray[Any], source: str) -> NDArray[np.bool_]:
    ids = episodes.reshape(len(episodes), -1)
    last = np.append((ids[1:] != ids[:-1]).any(axis=1), True)
    if len(np.unique(ids[last], axis=0)) < last.sum():
        raise StitchError(
            f"The episodes of {source} are interleaved. Sort its arrays by episode, or use a table."
        )
    return last
