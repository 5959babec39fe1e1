"""Writing a table so that users' labels stay text."""

import io
import re
from collections.abc import Iterable, Sequence
from csv import writer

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
    head, *rows = (
        "| " + " | ".join(_MARKDOWN.sub(r"\\\g<0>", _one_line(cell)) for cell in line) + " |"
        for line in lines
    )
    return "\n".join([head, "|---|" + "--:|" * (len(lines[0]) - 1), *rows, "", " ".join(notes), ""])


def latex(lines: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """A `tabular` for the booktabs package, with the notes as comments."""

    def escape(cell: str) -> str:
        text = re.sub(r"(?<![\w-])-(?=\d)", "$-$", _one_line(cell).translate(_LATEX))
        return "{}" + text if text.startswith(("[", "*")) else text  # or the \\ before would read it

    head, *rows = (" & ".join(map(escape, line)) + r" \\" for line in lines)
    begin = r"\begin{tabular}{l" + "r" * (len(lines[0]) - 1) + "}"
    body = [begin, r"\toprule", head, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join([*(f"% {note}" for note in notes), *body])


def csv(lines: Iterable[Sequence[str | float | None]]) -> str:
    def escape(cell: str | float | None) -> str | float | None:
        if not isinstance(cell, str):
            return cell
        text = _one_line(cell)
        return "'" + text if text.startswith(("=", "+", "-", "@")) else text  # a spreadsheet would run it

    writer(file := io.StringIO(), lineterminator="\n").writerows(map(escape, line) for line in lines)
    return file.getvalue()


def _one_line(text: str) -> str:
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())
