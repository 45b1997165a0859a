"""The notebook of the docs runs in a real kernel, on tiny networks."""

from pathlib import Path

import nbclient
import nbformat
import own_photos
import tiny_smolvlm
from traitlets.config import Config

NOTEBOOK = Path(__file__).parents[2] / "docs" / "tour.ipynb"


def test_it_goes_from_a_photograph_to_a_tuned_model(tmp_path, owl, lengthy):
  own_photos.write(tmp_path / "photos", "A {} disc lies on a table.", count=24)
  (tmp_path / "smolvlm").mkdir()
  networks = {key: x if isinstance(x, int) else str(x) for key, x in owl.items()}
  networks["regions.backbone"] = str(tiny_smolvlm.write(tmp_path / "smolvlm"))
  training = {"train.max_steps": 2, "train.skip_padding": False}
  training["evaluate.metrics"] = "CIDEr"
  notebook = nbformat.read(NOTEBOOK, as_version=4)
  (parameters,) = (x for x in notebook.cells if x.metadata.get("tags"))
  parameters.source += f"\nnetworks, training = {networks!r}, {training!r}"

  # The kernel listens on files, and on no port.
  sockets = Config(KernelManager={"transport": "ipc", "ip": str(tmp_path / "k")})
  place = {"metadata": {"path": str(tmp_path)}}
  nbclient.NotebookClient(notebook, config=sockets, resources=place).execute()

  shown = [
    output.data
    for cell in notebook.cells
    for output in cell.get("outputs", ())
    if output.output_type == "execute_result"
  ]
  assert ["text/html" in x for x in shown] == [True, False, True, True]
  assert "image/png" in shown[1]
  assert "cat" in shown[3]["text/html"] and "cat" not in shown[2]["text/html"]
  assert (tmp_path / "runs/notebook/results/test/scores.json").exists()
