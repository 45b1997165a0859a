"""A table with its caption and remarks, as Markdown or LaTeX."""

import re

_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {
  "\\": r"\textbackslash{}",
  "~": r"\textasciitilde{}",
  "^": r"\textasciicircum{}",
  "<": r"\textless{}",
  ">": r"\textgreater{}",
  "|": r"\textbar{}",
  "±": r"$\pm$",
}


def markdown(caption: str, lines: list[list[str]], remarks: list[str]) -> str:
  def text(words: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(words.split()))

  rows = [lines[0], ["---", *["---:"] * (len(lines[0]) - 1)], *lines[1:]]
  table = "".join(f"| {' | '.join(map(text, row))} |\n" for row in rows)
  return f"{text(caption)}\n\n{table}\n" + "".join(f"- {text(x)}\n" for x in remarks)


def latex(caption: str, lines: list[list[str]], remarks: list[str]) -> str:
  """It needs the packages booktabs and graphicx."""

  def text(words: str) -> str:
    return " ".join(words.split()).translate(str.maketrans(_LATEX))

  header, *rows = (" & ".join(map(text, row)) + r" \\" for row in lines)
  parts = [r"\begin{table*}", rf"\caption{{{text(caption)}}}"]
  parts += [r"\resizebox{\linewidth}{!}{%"]
  parts += [rf"\begin{{tabular}}{{l{'r' * (len(lines[0]) - 1)}}}", r"\toprule", header]
  parts += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}", ""]
  parts += [rf"{{\footnotesize {text(' '.join(remarks))}}}", r"\end{table*}"]
  return "\n".join(parts) + "\n"
