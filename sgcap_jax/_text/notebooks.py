"""Writes the HTML in which captions and graphs show themselves in a notebook."""

import html
from collections.abc import Iterable, Sequence

from sgcap_jax._text.grounding import find_phrase

COLOURS = dict(
  red="#c92a2a",
  blue="#1864ab",
  green="#2b8a3e",
  orange="#d9480f",
  purple="#862e9c",
  teal="#0b7285",
  pink="#a61e4d",
  yellow="#997404",
)


def block(inner: str) -> str:
  """Wraps HTML so that a notebook does not read a `$` in it as mathematics."""
  return f'<div class="tex2jax_ignore mathjax_ignore">{inner}</div>'


def caption_html(text: str, phrases: Iterable[tuple[str, int]] = ()) -> str:
  """Writes a caption, with each (phrase, object) in the colour of that object."""
  words, start = text.split(), 0
  marked = [*map(html.escape, words)]
  for phrase, position in phrases:
    if (first := find_phrase(words, phrase.split(), start)) is not None:
      start = first + len(phrase.split())
      line = f"border-bottom: 3px solid {_colour(position)}"
      marked[first] = f'<span style="{line}">{marked[first]}'
      marked[start - 1] += "</span>"
  return f'<p style="font-size: 1.3em">{" ".join(marked)}</p>'


def graph_html(
  labels: Sequence[str],
  attributes: Sequence[Sequence[str]],
  relations: Iterable[tuple[int, str, int]],
) -> str:
  """Writes a graph's objects in a row, and each relation on a line below them."""

  def node(position: int, words: Sequence[str] = ()) -> str:
    style = "color: white; border-radius: 6px; padding: 2px 8px; white-space: nowrap"
    name = html.escape(" ".join([*words, labels[position]]))
    return f'<span style="background: {_colour(position)}; {style}">{name}</span>'

  lines = [" ".join(node(i, words) for i, words in enumerate(attributes))]
  lines += [f"{node(s)} {html.escape(p)} &rarr; {node(o)}" for s, p, o in relations]
  return f'<p style="line-height: 2">{"<br>".join(lines) or "No objects."}</p>'


def _colour(position: int) -> str:
  return [*COLOURS.values()][position % len(COLOURS)]
