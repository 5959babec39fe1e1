"""Writing a table so that users' labels stay text."""

import io
import re
from collections.abc import Callable, Iterable, Sequence
from csv import writer

from tabulate import tabulate

# Brackets are harmless by themselves, and every interval has a pair.
_MARKDOWN = re.compile(r"[\\`*_|<&~$]|(?<=\])[(\[]|:(?=//)")
_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "–": "--",
    }
)


def markdown(lines: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    table = _tabulate(lines, "pipe", lambda cell: _MARKDOWN.sub(r"\\\g<0>", cell))
    return f"{table}\n\n{' '.join(notes)}\n"


def latex(lines: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """A `tabular` for the booktabs package, with the notes as comments."""

    def escape(cell: str) -> str:
        text = re.sub(r"(?<![\w-])-(?=\d)", "$-$", cell.translate(_LATEX))
        return "{}" + text if text.startswith(("[", "*")) else text  # or the \\ before would read it

    table = _tabulate(lines, "latex_raw", escape)  # its booktabs form would escape the cells again
    for rule in ("top", "mid", "bottom"):
        table = table.replace(r"\hline", rf"\{rule}rule", 1)
    return "".join(f"% {note}\n" for note in notes) + table + "\n"


def csv(lines: Iterable[Sequence[str | float | None]]) -> str:
    def escape(cell: str | float | None) -> str | float | None:
        if not isinstance(cell, str):
            return cell
        text = _one_line(cell)
        return "'" + text if text.startswith(("=", "+", "-", "@")) else text  # a spreadsheet would run it

    writer(file := io.StringIO(), lineterminator="\n").writerows(map(escape, line) for line in lines)
    return file.getvalue()


def _tabulate(lines: Sequence[Sequence[str]], form: str, escape: Callable[[str], str]) -> str:
    head, *rows = ([escape(_one_line(cell)) for cell in line] for line in lines)
    return tabulate(rows, head, form, disable_numparse=True, colglobalalign="right", colalign=["left"])


def _one_line(text: str) -> str:
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())
