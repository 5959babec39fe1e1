"""Deciding, from a table's header and first rows, how each column is read."""

import re
from dataclasses import dataclass, replace

import numpy as np

from stitchrl.data.options import Options
from stitchrl.data.origin import Finding
from stitchrl.data.readers import roles
from stitchrl.data.tables import cells, reward, rllib, time_column
from stitchrl.data.tables.table import Table
from stitchrl.errors import StitchError
from stitchrl.spaces import fold

ROW_NUMBERS = re.compile(r"unnamed:_\d+.*|index|index_level_\d+")  # as pandas writes them
QUALITY = re.compile(r"(.+?)[_./]?\(?(quality|status)\)?")  # of another column's values
# These would give the answer away. `giveaways` finds others by their values.
ANSWERS = re.compile(
    r"(action|reward)[_.].*|.*_reward|((episode|total|discounted)_)?returns?(_to_go)?|rtg|next[./].*"
    r"|advantages?|value_targets?|vf_preds|q_values?(_\d+)?|(frame|task|row|sample)_(index|idx)"
    r"|(prob|probs|probability|probabilities|propensity|pscore|log_?p|log_?probs?|logits?)(_?\d+|_action.*)?"
    r"|(logging|logged|logger|behaviou?r|policy|treatment|selection)_(.*_)?(prob|probs|probability|propensity)"
)


@dataclass
class Plan:
    roles: roles.Roles
    kinds: dict[str, cells.Kind]  # of the observations, next observations and actions
    declared: set[str]  # the columns that are names on the user's word
    formula: reward.Formula | None
    inputs: dict[str, cells.Kind | None]  # the formula's columns. None leaves one as it is
    chosen: bool  # the observations were named, by the user or in the usual way, and are not just the rest
    qualities: dict[str, str]  # for some columns, the one that says whether their values are good
    findings: list[Finding]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for used in [*self.roles.values(), self.inputs] for name in used))


def parser_of(table: Table, options: Options) -> cells.Parser:
    """For the table's sample."""
    places, lenient = table.places(np.arange(table.sample.height)), options.bad_rows != "refuse"
    return cells.Parser(places, table.decimal, options.decimal is not None, options.time_format, lenient)


def make(table: Table, options: Options) -> Plan:
    try:
        return _make(table, options)
    except StitchError as error:
        parser, sample = parser_of(table, options), table.sample
        if "no column" not in str(error) or options.pivot or table.sources or sample.width > 6:
            raise
        if not {"times", "names", "numbers"} <= {parser.kind(column) for column in sample}:
            raise
        hint = "If each row is one tag's sample, name the columns of tags and values with --pivot."
        raise StitchError(f"{error} {hint}") from error


def _make(table: Table, options: Options) -> Plan:
    columns, options = table.sample.columns, rllib.with_agents(options, table.sample)
    parser, formula, inputs = parser_of(table, options), None, list[str]()
    if callable(options.reward):
        formula, inputs, options = options.reward, columns, replace(options, reward="")
    elif options.reward and not reward.names_column(options.reward, columns):
        formula = reward.Expression(options.reward, columns, table.name)
        inputs, options = formula.columns, replace(options, reward="")
    found, findings = roles.assign(columns, options, table.name), list[Finding]()
    for role in ["actions"] if formula else ["actions", "reward"]:
        roles.need(found, role, columns, table.name)
    no_clocks = time_column.choose(found, table, options, parser)
    chosen = options.observations is not None or _choose_observations(
        found, table, no_clocks, parser, findings
    )
    observations = roles.need(found, "observations", columns, table.name)
    if options.next_observations is None:
        _pair_next_observations(found, columns, keep_usual=options.observations is None)
    roles.check_next(found, table.name)

    learned = observations + found["actions"]
    declared = set(roles.find(options.categorical or (), learned, "categorical", table.name))
    for name in found["actions"] if options.discrete else ():
        if cells.is_text(sample := table.sample[name]) and not cells.holds_arrays(sample):
            declared |= set() if parser.mostly_numbers(sample) else {name}
    kinds: dict[str, cells.Kind] = {
        name: "names" if name in declared else parser.kind(table.sample[name]) for name in learned
    }
    if timed := [name for name in learned if kinds[name] == "times"]:
        raise StitchError(
            f"{table.name}: {timed[0]!r} holds times, which cannot be learned from. Leave it out, or compute "
            "a number from it, such as the hour of the day."
        )
    for name, after in zip(observations, found.get("next_observations", ()), strict=False):
        kinds[after], declared = kinds[name], declared | ({after} if name in declared else set())
    needed: dict[str, cells.Kind | None] = {name: parser.kind(table.sample[name]) for name in inputs}
    if not isinstance(formula, reward.Expression):  # a function is given every column, whatever it holds
        needed = {
            name: "numbers"
            if kinds.get(name) == "numbers" or parser.all_numbers(table.sample[name])
            else None
            for name in inputs
        }
    plan = Plan(
        found,
        kinds,
        declared,
        formula,
        needed,
        chosen or "next_observations" in found,
        _qualities(table),
        findings,
    )
    if repeated := [name for name in plan.columns if name in table.repeated]:
        raise StitchError(
            f"{table.name} has more than one column named {table.repeated[repeated[0]]!r}. Rename one."
        )
    return plan


def _choose_observations(
    found: roles.Roles, table: Table, no_clocks: list[str], parser: cells.Parser, findings: list[Finding]
) -> bool:
    """Those with a usual name, or else all that have no other role. Returns whether they had such a name."""
    columns, usual = table.sample.columns, found.get("observations", [])
    taken = {name for role, names in found.items() if role != "observations" for name in names}
    folded = {fold(name): name for name in columns}
    taken |= {folded[key] for name in folded for key in roles.next_names(name) if key in folded}
    free = [name for name in columns if name not in taken and not ROW_NUMBERS.fullmatch(fold(name))]
    # One number that happens to be called "state" is a column like any other.
    is_vector = len(usual) > 1 or any(cells.holds_arrays(table.sample[name]) for name in usual)
    if not (named := bool(usual) and (is_vector or "next_observations" in found)):
        qualities = set(_qualities(table).values())
        usual = [
            name
            for name in free
            if (name in no_clocks or not roles.is_usual(name))
            and name not in qualities
            and not re.fullmatch(r"\$\w+\$", name)  # a logger's own marks, such as $RT_OFF$
            and not time_column.is_unix_time(table.sample[name])
            and not ANSWERS.fullmatch(fold(name))
            and parser.kind(table.sample[name]) != "times"
        ]
    if usual:
        found["observations"] = usual
    if unused := [name for name in free if name not in usual]:
        message = (
            f"These columns are not used: {', '.join(unused)}. Add any that are state with --observations."
        )
        findings.append(Finding("unused_columns", message, "note"))
    return named


def _qualities(table: Table) -> dict[str, str]:
    """A pump's status is state. A column is about quality if it says Good or Bad, or OPC's 192."""
    folded = {fold(name): name for name in table.sample.columns}
    return {
        folded[found[1]]: name
        for words, name in folded.items()
        if (found := QUALITY.fullmatch(words))
        and found[1] in folded
        and not table.sample[name].dtype.is_nested()
        if cells.text(table.sample[name]).str.contains(r"(?i)^(good|bad|192)\b").sum()
        > table.sample.height / 2
    }


def _pair_next_observations(found: roles.Roles, columns: list[str], keep_usual: bool) -> None:
    observations = found["observations"]
    if all(roles.next_column(name, columns) for name in observations):
        found["next_observations"] = [roles.next_column(name, columns) or "" for name in observations]
    elif not keep_usual and not all(roles.usual("observations", [name]) for name in observations):
        found.pop("next_observations", None)
