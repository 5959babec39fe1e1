"""Deciding, from a table's header and first rows, how each column is read."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding
from stitchrl.data.readers import roles
from stitchrl.data.tables import cells, reward, rllib
from stitchrl.data.tables.table import Table
from stitchrl.errors import StitchError
from stitchrl.spaces import fold

Kind = Literal["numbers", "names", "arrays"]
ROW_NUMBERS = re.compile(r"unnamed:_\d+|index|index_level_\d+")  # as pandas writes them
OUTCOMES = re.compile(r"(action|reward)_.*|.*_reward|returns?")  # these would give the answer away


@dataclass
class Plan:
    roles: roles.Roles
    kinds: dict[str, Kind]  # of the observations, next observations and actions
    formula: reward.Formula | None
    inputs: dict[str, bool]  # the formula's columns, and whether each is text that stands for numbers
    findings: list[Finding]


def make(table: Table, options: Options, parser: cells.Parser) -> Plan:
    columns, options = table.sample.columns, rllib.with_agents(options, table.sample)
    formula, needed = None, list[str]()
    if callable(options.reward):
        formula, needed, options = options.reward, columns, replace(options, reward="")
    elif options.reward and not reward.names_column(options.reward, columns):
        formula = reward.Expression(options.reward, columns, table.name)
        needed, options = formula.columns, replace(options, reward="")
    found, findings = roles.assign(columns, options, table.name), list[Finding]()
    for role in ["actions"] if formula else ["actions", "reward"]:
        roles.need(found, role, columns, table.name)
    if options.observations is None:
        _choose_observations(found, table, findings)
    observations = roles.need(found, "observations", columns, table.name)
    if options.next_observations is None:
        _pair_next_observations(found, columns, keep_usual=options.observations is None)
    roles.check_next(found, table.name)

    categorical = roles.find(
        options.categorical or (), observations + found["actions"], "categorical", table.name
    )
    kinds: dict[str, Kind] = {}
    for name in observations + found["actions"]:
        sample = table.sample[name]
        named = (
            name in found["actions"]
            and options.discrete
            and cells.is_text(sample)
            and not parser.all_numbers(sample)
        )
        if sample.dtype.is_temporal():
            raise StitchError(
                f"{table.name}: {name!r} holds times, which cannot be learned from. Choose the "
                "--observations."
            )
        if name in categorical or named or cells.holds_names(sample):
            kinds[name] = "names"
        else:
            kinds[name] = "arrays" if cells.holds_arrays(sample) else "numbers"
    kinds |= {
        after: kinds[name]
        for name, after in zip(observations, found.get("next_observations", ()), strict=False)
    }
    inputs = {
        name: cells.is_text(table.sample[name])
        and not cells.holds_names(table.sample[name])
        and (isinstance(formula, reward.Expression) or parser.all_numbers(table.sample[name]))
        for name in needed
    }
    return Plan(found, kinds, formula, inputs, findings)


def _choose_observations(found: roles.Roles, table: Table, findings: list[Finding]) -> None:
    """Those with a usual name, or else all that have no other role."""
    columns, usual = table.sample.columns, found.get("observations", [])
    taken = {name for role, names in found.items() if role != "observations" for name in names}
    taken |= {after for name in columns if (after := roles.next_column(name, columns))}
    free = [name for name in columns if name not in taken and not ROW_NUMBERS.fullmatch(fold(name))]
    # One number that happens to be called "state" is a column like any other.
    is_vector = len(usual) > 1 or any(cells.holds_arrays(table.sample[name]) for name in usual)
    if not (usual and (is_vector or "next_observations" in found)):
        usual = [name for name in free if not roles.is_usual(name) and not OUTCOMES.fullmatch(fold(name))]
    if usual:
        found["observations"] = usual
    if unused := [name for name in free if name not in usual]:
        message = (
            f"These columns are not used: {', '.join(unused)}. Add any that are state with --observations."
        )
        findings.append(Finding("unused_columns", message, "note"))


def _pair_next_observations(found: roles.Roles, columns: list[str], keep_usual: bool) -> None:
    pairs = [after for name in found["observations"] if (after := roles.next_column(name, columns))]
    if len(pairs) == len(found["observations"]):
        found["next_observations"] = pairs
    elif not keep_usual and not all(roles.usual("observations", [name]) for name in found["observations"]):
        found.pop("next_observations", None)
