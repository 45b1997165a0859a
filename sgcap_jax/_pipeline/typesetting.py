"""Writes a table of results as Markdown, LaTeX, CSV or HTML, with its text escaped."""

import csv
import dataclasses
import html
import io
import logging
import re

from etils.epath import Path

from sgcap_jax._pipeline.runs import outputs
from sgcap_jax._runtime import storage
from sgcap_jax._text import notebooks
from sgcap_jax.data._store import digests

_log = logging.getLogger(__name__)
_LATEX_ESCAPES = str.maketrans(
  {x: f"\\{x}" for x in "&%$#_{}"}
  | {x: f"{{{x}}}" for x in "[]*"}  # At the start of a row, they would belong to \\.
  | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
  }
)
Figures = dict[str, str | float | None]


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
  """A table of results, from `experiment.table`. It prints as Markdown.

  Attributes:
    caption: says what the cells hold.
    cells: the header and then the rows, as text.
    notes: the sentences under the table.
    rows: each row's figures, unrounded and on the scores' own scale, as in the CSV.
  """

  caption: str
  cells: list[list[str]]
  notes: list[str]
  rows: list[Figures]

  def __repr__(self) -> str:
    return self.markdown()

  def markdown(self) -> str:
    """Returns the table in GitHub's Markdown."""

    def escape(text: str) -> str:
      return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(text.split()))

    header, *body = self.cells
    rows = [header, ["---", *["---:"] * (len(header) - 1)], *body]
    grid = "".join(f"| {' | '.join(map(escape, row))} |\n" for row in rows)
    notes = "".join(f"- {escape(note)}\n" for note in self.notes)
    return f"{escape(self.caption)}\n\n{grid}\n{notes}"

  def latex(self) -> str:
    """Returns the table for LaTeX, which needs the packages booktabs and graphicx."""

    def escape(text: str) -> str:
      return " ".join(text.split()).translate(_LATEX_ESCAPES)

    header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in self.cells)
    lines = [r"\begin{table*}", rf"\caption{{{escape(self.caption)}}}"]
    lines += [r"\resizebox{\linewidth}{!}{%"]
    lines += [rf"\begin{{tabular}}{{l{'r' * (len(self.cells[0]) - 1)}}}", r"\toprule"]
    lines += [header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}", ""]
    lines += [rf"{{\footnotesize {escape(' '.join(self.notes))}}}", r"\end{table*}"]
    return "\n".join(lines) + "\n"

  def csv(self) -> str:
    """Returns `rows` as CSV. A name that would run as a formula gets a `'` first."""
    writer = csv.DictWriter(file := io.StringIO(), self.rows[0], lineterminator="\n")
    writer.writeheader()
    for row in self.rows:
      writer.writerow(row | {"row": re.sub(r"^(?=\s*[-+=@])", "'", str(row["row"]))})
    return file.getvalue()

  def _repr_html_(self) -> str:
    rows = (
      "<tr>" + "".join(f"<{tag}>{html.escape(x)}</{tag}>" for x in row) + "</tr>"
      for number, row in enumerate(self.cells)
      for tag in ["td" if number else "th"]
    )
    notes = "".join(f"<li>{html.escape(note)}</li>" for note in self.notes)
    caption = f"<p>{html.escape(self.caption)}</p>"
    return notebooks.block(f"{caption}<table>{''.join(rows)}</table><ul>{notes}</ul>")


def save(table: Table, folder: Path, name: str) -> None:
  """Writes NAME.md, NAME.tex and NAME.csv. An edited one first moves to `earlier/`."""
  texts = {"md": table.markdown(), "tex": table.latex(), "csv": table.csv()}
  for suffix, text in texts.items():
    file, contents = folder / f"{name}.{suffix}", text.encode()
    if not outputs.may_write(file, contents, str(file)):
      edited = file.read_bytes()
      kept = (
        folder / "earlier" / f"{name}-{digests.of_value(edited.hex())[:8]}.{suffix}"
      )
      storage.write_bytes(kept, edited)
      file.unlink()
      _log.warning("%s was not as a table left it, and is now %s.", file, kept)
    outputs.write(file, contents, str(file))
