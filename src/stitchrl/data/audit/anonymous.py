"""Findings in words that can be passed on: without ids, cells' values, labels or paths."""

from collections.abc import Iterable
from dataclasses import replace

from stitchrl.data.origin import Finding

# Their messages hold only counts and the names of columns. Any other kind is reworded, a new one too.
HARMLESS = frozenset(
    "clipped_rewards final_rows no_flags other_observations partial_games "  # noqa: SIM905
    "possible_time_limits repeated_episodes shrunk_frames shuffled time_limits unfinished_episode "
    "unfinished_log unused_columns constant_return one_step pivoted resampled "
    "unobserved_columns gives_away unrelated_rows".split()
)
WORDS = {
    "action_kind": "Whether the actions are choices or amounts was guessed from their values.",
    "actions_out_of_range": "Some actions leave the simulator's range.",
    "coarse_column": "An observation's offset is so large that float32 loses its detail.",
    "constant_column": "Some columns never change.",
    "constant_reward": "Every reward is the same.",
    "different_tasks": "Some of the joined logs look like different tasks.",
    "extreme_value": "Some values lie far from the rest of their column.",
    "flag_mid_episode": "A flag is set before the end of its episode.",
    "flags_out_of_step": "The observations do not jump where the episodes end.",
    "non_finite": "Some rows have an empty, non-finite or absurd value.",
    "one_action": "Only one action was logged.",
    "outages": "The record was cut where its time skips ahead.",
    "reordered": "The rows were put in order.",
    "repeated_row": "Some rows are repeated.",
    "similar_labels": "Some labels differ only in spelling.",
    "skipped_files": "Some files in the log's folder were not read.",
    "terminal_runs": "Each episode ends at its first terminal flag, and the rows after it are left out.",
    "time_gap": "The time skips ahead inside an episode.",
    "unfilled_rows": "Rows of zeros or NaN are left out as unfilled.",
    "unflagged_ends": "Some episodes end without a flag.",
    "unflagged_jump": "The observations jump inside an episode, as in a reset.",
    "unit_actions": "The actions fill only ±1 of the simulator's range.",
    "unused_cameras": "The log's cameras are not read.",
}


def reword(findings: Iterable[Finding]) -> list[Finding]:
    def words(kind: str) -> str:
        what = WORDS.get(kind, f"The audit found: {kind.replace('_', ' ')}.")
        return f"{what} `stitchrl inspect` gives the details."

    reworded = (one if one.kind in HARMLESS else replace(one, message=words(one.kind)) for one in findings)
    return list(dict.fromkeys(reworded))
