"""Start and end markers, such as `<start>` and `endseq`, that other tools add."""

import re
from collections.abc import Iterable, Sequence


def _marker(names: str, plain: str) -> str:
  return rf"(?:[<\[]{{1,2}}\|?(?:{names})\|?[>\]]{{1,2}}|\b(?:{plain})\b)"


_START = _marker(
  "start|startseq|sos|bos|s|cls|begin|go|startoftext",
  "start_?(?:seq|token|sen)|sos_token|bos_token|ssss",
)
_END = _marker(
  "end|endseq|eos|/s|e|sep|stop|endoftext", "end_?(?:seq|token|sen)|eos_token|eeee"
)
_MARKERS = re.compile(rf"^\s*{_START}\s*|{_END}[\s.]*$", re.IGNORECASE)
_WRAPPED = re.compile(rf"\s*{_START}.*{_END}[\s.]*", re.IGNORECASE | re.DOTALL)
# Bare words like "start" and "end" are markers only if they wrap nearly every caption.
_PLAIN = re.compile(
  r"\s*(start|begin|sos|bos)\b\s*(.*?)\s*\b(end|stop|eos)[\s.]*",
  re.IGNORECASE | re.DOTALL,
)
_NEARLY_ALL = 0.9


def find(captions: Iterable[str]) -> list[str]:
  """Lists the distinct start and end markers, such as `<start>`, in `captions`."""
  texts = list(captions)
  markers = [x[0].strip(" \t\r\n.") for text in texts for x in _MARKERS.finditer(text)]
  markers += (
    word for match in _match_plain_markers(texts) if match for word in match.group(1, 3)
  )
  return list(dict.fromkeys(markers))


def _strip(caption: str) -> str:
  stripped, count = _MARKERS.subn("", caption)
  return stripped.strip() if count else caption


def unwrap(captions: Sequence[str]) -> list[str]:
  """Removes start and end markers, such as `<start>`, from a data set's captions.

  If most captions have no marker, a caption is changed only if it has both a start and
  an end marker. A lone marker may be real text: "a sign that says [STOP]".
  """
  if plain := _match_plain_markers(captions):
    return [x[2] if x else text for x, text in zip(plain, captions, strict=True)]
  bare = list(map(_strip, captions))
  pairs = list(zip(captions, bare, strict=True))
  if 2 * sum(old != new for old, new in pairs) > len(pairs):
    return bare
  return [new if old != new and _WRAPPED.fullmatch(old) else old for old, new in pairs]


def _match_plain_markers(captions: Sequence[str]) -> list[re.Match[str] | None]:
  matches = list(map(_PLAIN.fullmatch, captions))
  return matches if sum(map(bool, matches)) > _NEARLY_ALL * len(matches) else []
