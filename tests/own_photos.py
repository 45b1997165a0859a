"""A dozen drawn photographs with their captions, as a user's own folder."""

import runs
from PIL import Image, ImageDraw

from sgcap_jax import inference

COLOURS = ("red", "green", "blue", "yellow")
RUSSIAN = "Круг цвета {} лежит на столе."
CHEAP = {
  "regions.source": "grid",
  "regions.backbone": "tiny",
  "regions.image_size": 32,
  "graphs.source": "none",
  "model.hidden": 32,
  "model.attention": 8,
  "train.skip_padding": False,  # Its steps take several times as long to compile.
  "train.cross_entropy.learning_rate": 0.01,
  "train.self_critical.epochs": 0,
  "evaluate.metrics": "Bleu,CIDEr",
}


# For a run that must learn a colour from a graph or a focus. With `custom.py`'s own
# values, so tiny a model stalls before it does from some seeds.
STEADY = {"model.copies": False, "model.encoder.layers": 2, "train.optimizer.b2": 0.999}


# For a run that starts from another, and takes its model's settings from there.
FINE_TUNING = {
  "train.skip_padding": False,
  "train.self_critical.epochs": 0,
  "evaluate.metrics": "Bleu,CIDEr",
}


def write(root, caption="A {} disc lies on paper.", count=12, first=0, folder=""):
  """Returns each photograph's caption, by its path."""
  (root / folder).mkdir(parents=True, exist_ok=True)
  captions = {}
  for number in range(first, first + count):
    image, colour = Image.new("RGB", (48, 48), "white"), COLOURS[number % 4]
    ImageDraw.Draw(image).ellipse((3, 3, 44, 44), colour)
    image.putpixel((0, 0), (number, number, number))
    image.save(path := root / folder / f"shot{number}.png")
    captions[path] = caption.format(colour)
  rows = (f"{path.relative_to(root)},{text}\n" for path, text in captions.items())
  (root / "captions.csv").write_text("file_name,caption\n" + "".join(rows), "utf-8")
  return captions


def command(root, workdir, settings=CHEAP):
  flags = runs.flags({"data.root": root, **settings})
  return ["--config=configs/custom.py", f"--workdir={workdir}", *flags]


def captions_by(workdir, photos):
  captioner = inference.load(workdir)
  return [captioner(photo).caption for photo in photos]
