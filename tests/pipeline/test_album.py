"""Which file a drawing takes the place of."""

from etils.epath import Path
from PIL import Image, PngImagePlugin

from sgcap_jax._pipeline.runs.outputs import Album


def draw(folder, owner, by=""):
  """One command, for the photograph cat.png of this owner, in the owner's colour."""
  photograph = Path(folder, owner, "cat.png")
  photograph.parent.mkdir(exist_ok=True)
  (picture := Image.new("RGB", (4, 4), owner)).save(photograph)
  return Album(Path(folder, "drawn"), [photograph], by).add(photograph, picture)


def test_a_drawing_replaces_only_that_of_the_same_photograph_and_captioner(tmp_path):
  commands = [("red", ""), ("blue", ""), ("blue", ""), ("red", ""), ("red", "other")]
  paths = [draw(tmp_path, *command) for command in commands]
  stems = [path.name.removesuffix(".graph.png") for path in paths]
  assert stems == ["cat", "cat-2", "cat-2", "cat", "cat-3"]
  colours = [Image.open(path).getpixel((0, 0)) for path in paths[:2]]
  assert colours == [(255, 0, 0), (0, 0, 255)]
  assert not any(x in paths[-1].read_bytes() for x in (b"other", bytes(tmp_path)))


def test_a_users_files_and_edits_are_kept(tmp_path):
  edited, text = Image.open(first := draw(tmp_path, "red")), PngImagePlugin.PngInfo()
  for key, value in edited.info.items():
    text.add_text(key, value)
  edited.putpixel((0, 0), (1, 2, 3))
  edited.save(first, pnginfo=text)
  Image.new("RGB", (4, 4), "red").save(first.with_name("cat-2.graph.png"))
  first.with_name("CAT-3.graph.png").write_text("notes")
  before = {path: path.read_bytes() for path in first.parent.iterdir()}
  assert draw(tmp_path, "red").name == "cat-4.graph.png"
  assert {path: path.read_bytes() for path in before} == before
