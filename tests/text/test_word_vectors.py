"""Word vectors from users' files, and trained ones."""

import gzip
import random
import tracemalloc

import numpy as np
import pytest

from sgcap_jax import UserError
from sgcap_jax._text import word_vectors

GLOVE = "on 3 4\ncafé 0 1\ntop 1 0\nunused 0 5\n"
ROWS = [(word, np.float32(rest)) for word, *rest in map(str.split, GLOVE.splitlines())]


def binary(rows, end=b""):
  records = (f"{word} ".encode() + vector.tobytes() + end for word, vector in rows)
  return b"%d %d\n" % (len(rows), len(rows[0][1])) + b"".join(records)


BINARY, LINED = binary(ROWS), binary(ROWS, b"\n")
FILES = {
  "glove.txt": GLOVE.encode(),
  "windows.txt": GLOVE.replace("\n", "\r\n").encode("utf-8-sig"),
  "word2vec.vec": f"4 2\n{GLOVE}".encode(),
  "typed.vec": f"4 2\n\n{GLOVE}\n".replace(" ", " \t").encode("utf-8-sig"),
  "text.bin": f"4 2\n{GLOVE}".encode(),
  "trailing.vec": f"4 2\n{GLOVE}".replace("\n", " \r\n\r\n").encode(),
  "glove.txt.gz": gzip.compress(GLOVE.encode(), mtime=0),
  "control.vec": f"4 2\n{GLOVE}".replace("unused", "\x01").encode(),
  "word2vec.bin": BINARY,
  "newlines.bin": LINED,
  "no_last_newline.bin": LINED[:-1],
  "cut_character.bin": BINARY.replace(b"unused", b"caf\xc3"),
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
    (BINARY[:-3], "ends in record 4 of the 4"),
    (b"5" + LINED[1:], "ends in record 5 of the 5"),
    (b"3" + LINED[1:], "goes on after record 3"),
    (b"4 1" + LINED[3:], "record 2 is not a word and 1 numbers"),
    (LINED.replace(b"top \0", b"top "), "record 3 is not a word and 2 numbers"),
    (LINED.replace(b"\n", b"\r\n"), "record 2 is not a word"),
    (b"99999999999" + BINARY[1:], "promises 99,999,999,999 rows"),
    (b"4 2000000000" + BINARY[3:], "of 2,000,000,000 numbers"),
    (b"0 2\n", "promises 0 rows"),
    (b"4 2\n" + bytes(20_000), "record 1 has a word of over 10,000 bytes"),
    (b"on 1 2\n" + b"x" * 2_000_000, "line 2 has over 1,000,000 characters"),
    (b"on" + b" 1" * 10_001, "line 1 is not a word and 1 to 10,000 numbers"),
    (binary([*ROWS, ("of", np.float32([1, "inf"]))]), r"record 5 \('of'\).*not finite"),
    ("2 2\non 1.0 2.0\ncafé 1.0 2.0\n".encode("latin-1"), "line 3 is not UTF-8"),
    (b"on 1 2\ntop 1 2of 3 4\n", "line 2 is not a word and 2 numbers"),
    (b"on 1 2\ntop nan 2 3\n", "line 2 is not a word and 2 numbers"),
    (b"on 1 2\n. . . 1\n", "line 2 is not a word and 2 numbers"),
    (b"on 1 2 3\ntop 1 x 3\n", "line 2 is not a word and 3 numbers"),
    (b"2 3\non 1 2\ntop 1 2\n", "line 2 is not a word and 3 numbers"),
    (b"3 2\non 1 2\ntop 1 2\n", "has 2 rows and should have 3"),
    (b"on 1 2\n\ntop 1e50 2\n", r"line 3 \('top'\).*not finite"),
    (GLOVE.encode("utf-16"), "must be UTF-8"),
    (b"on 1 2\ntop 1 2 3\n", "line 2 is not a word and 2 numbers"),
    (b"on 1 2\ntop 1\n", "line 2 is not a word and 2 numbers"),
    (b"1 2\non 1 2\ntop 1 2\n", "has 2 rows and should have 1"),
    (b"on 1,5 2\n", "line 1 is not a word"),
    (b"", "Cannot read"),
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


@pytest.mark.parametrize("space", [" ", "\xa0"])
def test_a_word_with_spaces_is_not_taken_for_its_first_piece(tmp_path, space):
  text = "._._. 0 5\non_name@domain.com 5 0\n1984 0 5\non 3 4\non 4 3\n"
  vectors = read(tmp_path, "glove.txt", text.replace("_", space).encode())
  assert (vectors.vectors.tolist(), vectors.mean_norm) == ([[3, 4]], 5)


@pytest.mark.parametrize(
  ("tail", "message"),
  [
    ("other 1\n", "line 10001 is not"),
    ("other 1 2 3\n", "line 10001 is not"),
    (". . . 1\n", "line 10001 is not"),
    ("other nan 1\ntop inf 1\n", "line 10002 .*not finite"),
  ],
)
def test_rows_far_down_are_checked(tmp_path, tail, message):
  with pytest.raises(UserError, match=message):
    read(tmp_path, "long.txt", ("w 0 2\n" * 10_000 + tail).encode())


@pytest.mark.parametrize("name", ["large.bin", "large.bin.gz"])
def test_a_binary_file_is_not_held_whole(tmp_path, monkeypatch, name):
  monkeypatch.setattr(word_vectors, "_ROWS_FOR_NORM", 10)
  read(tmp_path, "imports.bin", BINARY)
  ones = np.ones(1000, np.float32)
  content = binary([*((f"w{i}", ones) for i in range(10_000)), ("top", 2 * ones)])
  path = tmp_path / name
  path.write_bytes(gzip.compress(content, 1) if name.endswith(".gz") else content)
  tracemalloc.start()
  try:
    vectors = word_vectors.read(path, ["top"]).vectors
    _, peak = tracemalloc.get_traced_memory()
  finally:
    tracemalloc.stop()
  assert vectors.tolist() == [[2] * 1000]
  assert peak < len(content) / 4


def random_file(seed):
  """A name, its content, and the rows in it."""
  rng = random.Random(seed)
  words = ["on", *rng.sample(["top", "café", "1984", "nan", ",", "हु", "a\xa0b"], 5)]
  rng.shuffle(words)
  table = np.random.default_rng(seed).normal(size=(6, rng.choice([2, 3, 50])))
  rows = list(zip(words, table.astype(np.float32), strict=True))
  end = rng.choice(["\n", " \n", "\r\n", "\n\n"])
  text = "".join(" ".join([word, *map(str, vector)]) + end for word, vector in rows)
  headed = f"6 {table.shape[1]}{end}{text}"
  content = rng.choice(
    [text.encode(), headed.encode("utf-8-sig"), binary(rows), binary(rows, b"\n")]
  )
  if rng.random() < 0.3:
    return "vectors.gz", gzip.compress(content, mtime=0), dict(rows)
  return "vectors", content, dict(rows)


def test_random_tables_come_back_exactly(tmp_path):
  for seed in range(200):
    name, content, rows = random_file(seed)
    (tmp_path / name).write_bytes(content)
    found = word_vectors.read(tmp_path / name, rows)
    assert found.words == sorted(rows), seed
    assert found.vectors.tolist() == [rows[word].tolist() for word in found.words], seed


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_random_damage_gives_finite_vectors_or_a_message(tmp_path):
  refused = 0
  for seed in range(600):
    name, content, _ = random_file(seed)
    rng = random.Random(-seed)
    at = rng.randrange(rng.choice([8, len(content), len(content)]))
    new = rng.choice([b"", b" ", b"\n", b"9" * 12, rng.randbytes(rng.randint(1, 8))])
    rest = content[at + rng.choice([0, 1, 4, len(content)]) :]
    try:
      found = read(tmp_path, name, content[:at] + new + rest)
    except UserError:
      refused += 1
    else:
      assert np.isfinite(found.for_labels(["on", "unknown"])).all(), seed
  assert 300 < refused < 600


def test_trained_vectors_follow_the_seed():
  sentences = [["a", "man", "on", "a", "horse"], ["a", "dog"]] * 20
  a, b, c = (word_vectors.train(sentences, 8, seed).vectors for seed in (1, 1, 2))
  assert a.shape == (5, 8)
  assert a.tolist() == b.tolist() != c.tolist()


def test_vectors_of_few_captions_point_in_different_directions():
  rng = np.random.default_rng(0)
  topics = [[f"{topic}{n}" for n in range(12)] for topic in "abcdefgh"]
  sentences = [["a", *rng.choice(words, 8).tolist()] for words in topics * 4]
  vectors = word_vectors.train(sentences, 100, 0).vectors
  directions = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
  assert np.mean(directions @ directions.T) < 0.6


def test_real_files(real_data):
  folder = real_data / "specimens" / "word_vectors"
  glove = word_vectors.read(folder / "test_glove.txt", ["the", "ö", "into"])
  assert (glove.words, glove.vectors.shape) == (["into", "the", "ö"], (3, 50))
  expected = [[0.66749, -0.41321], [0.418, 0.24968], [0.013441, 0.23682]]
  np.testing.assert_allclose(glove.vectors[:, :2], expected, rtol=1e-6)
  # The file's last record and its first, from a hex dump.
  found = word_vectors.read(folder / "euclidean_vectors.bin", ["the", "fly"])
  assert (found.words, found.vectors.shape) == (["fly", "the"], (2, 10))
  assert found.vectors[:, :2].tobytes().hex() == "8f35333fc48b543fb9c8d73ef2316f3f"
