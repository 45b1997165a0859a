"""Word vectors from users' files, and trained ones."""

import gzip

import numpy as np
import pytest

from sgcap_jax import UserError
from sgcap_jax._text import word_vectors

GLOVE = "on 3 4\ncafé 0 1\ntop 1 0\nunused 0 5\n"
BINARY = b"4 2\n" + b"".join(
  f"{word} ".encode() + np.float32(numbers).tobytes()
  for word, *numbers in map(str.split, GLOVE.splitlines())
)
FILES = {
  "glove.txt": GLOVE.encode(),
  "windows.txt": GLOVE.replace("\n", "\r\n").encode("utf-8-sig"),
  "word2vec.vec": f"4 2\n{GLOVE}".encode(),
  "typed.vec": f"4 2\n\n{GLOVE}\n".replace(" ", " \t").encode("utf-8-sig"),
  "text.bin": f"4 2\n{GLOVE}".encode(),
  "word2vec.bin": BINARY,
  "word2vec.bin.gz": gzip.compress(BINARY, mtime=0),
}


def read(folder, name, content):
  (folder / name).write_bytes(content)
  return word_vectors.read(folder / name, ["on", "top", "of", "café"])


@pytest.mark.parametrize("name", FILES)
def test_a_label_is_the_mean_of_its_known_words(tmp_path, name):
  vectors = read(tmp_path, name, FILES[name])
  assert vectors.words == ["café", "on", "top"]
  found = vectors.for_labels(["on top of", "café", "of", "and", "of"])
  assert found[:2].tolist() == [[2, 2], [0, 1]]
  assert np.linalg.norm(found[2:], axis=1) == pytest.approx([3] * 3)
  assert found[2].tolist() == found[4].tolist() != found[3].tolist()


@pytest.mark.parametrize(
  ("content", "message"),
  [
    (BINARY[:-3], "cannot read"),
    (GLOVE.encode("utf-16"), "must be UTF-8"),
    (b"on 1 2\ntop 1 2 3\n", "line 2 is not a word and 2 numbers"),
    (b"on 1 2\ntop 1\n", "line 2 is not a word and 2 numbers"),
    (b"1 2\non 1 2\ntop 1 2\n", "has 2 rows and should have 1"),
    (b"on 1,5 2\n", "cannot read"),
    (b"", "cannot read"),
    (b"ON 1 2\n", "has no word of any label"),
    (b"on nan 2\n", "not finite"),
  ],
  ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(tmp_path, content, message):
  with pytest.raises(UserError, match=message):
    read(tmp_path, "vectors.txt", content)


def test_a_word_is_found_far_down_a_long_file(tmp_path):
  rows = "".join(f"w{i} 0 2\n" for i in range(20_000))
  vectors = read(tmp_path, "long.txt", f"{rows}.\xa0. 1 1\ntop 7 8".encode())
  assert (vectors.vectors.tolist(), vectors.mean_norm) == ([[7, 8]], 2)


def test_trained_vectors_follow_the_seed():
  sentences = [["a", "man", "on", "a", "horse"], ["a", "dog"]] * 20
  a, b, c = (word_vectors.train(sentences, 8, seed).vectors for seed in (1, 1, 2))
  assert a.shape == (5, 8)
  assert a.tolist() == b.tolist() != c.tolist()


def test_real_files(real_data):
  folder = real_data / "specimens" / "word_vectors"
  glove = word_vectors.read(folder / "test_glove.txt", ["the"]).vectors
  assert glove[0, :2] == pytest.approx([0.418, 0.24968])
  binary = word_vectors.read(folder / "euclidean_vectors.bin", ["the", "of"]).vectors
  assert binary.shape == (2, 10)
