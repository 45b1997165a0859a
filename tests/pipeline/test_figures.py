"""The figure of one image, and what shows itself in a notebook."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from sgcap_jax import UserError, data, decoding, experiment, inference
from sgcap_jax._pipeline import figure


def texts_in(drawn):
  return [text.get_text() for text in drawn.axes[0].texts]


@pytest.mark.parametrize("split", ["train", "test"])
def test_a_figure_has_the_caption_references_and_a_picture_for_each_word(
  own_run, split
):
  run = experiment.open(own_run.workdir)
  example = run.dataset(split).examples[0]
  drawn = run.show(example.file_name)
  (reference,) = example.captions
  words = reference.lower().rstrip(".").split()
  assert texts_in(drawn) == [reference, "References", reference, *words]
  assert len(drawn.axes[0].images) == 1 + len(words)
  assert Image.open(io.BytesIO(drawn._repr_png_())).width == 1280
  drawn.savefig(file := io.BytesIO(), format="pdf")
  assert file.getvalue().startswith(b"%PDF")
  with pytest.raises(UserError, match=r"not one image of this run.*shot"):
    run.show("nobody")


def test_a_figure_shows_the_models_own_weights_on_the_triples(coco_run):
  run = experiment.open(coco_run)
  examples = run.dataset("val").examples
  row = next(i for i, x in enumerate(examples) if x.graph.predicates)
  batch = next(run.batches("val", len(examples)))
  ids = run.vocabulary.encode(run.captions("val")[examples[row].image_id])
  tokens = np.tile(ids, (len(examples), 1))
  weights = decoding.attention_weights(run.decoder, batch.regions, batch.graph, tokens)
  triples = examples[row].graph.triples()
  texts = texts_in(run.show(examples[row].image_id))
  shown = [float(x) for x in texts if x[:2] in ("0.", "1.")]
  expected = weights["attend_triples"][row, :, : len(triples)]
  np.testing.assert_allclose(shown, expected.ravel(), atol=0.006)
  assert {" ".join(triple) for triple in triples} <= set(texts)


def test_a_photograph_is_lit_where_the_attention_is():
  regions = [{"box": [0, 0, 0.5, 1]}, {"box": [0.5, 0, 1, 1]}]
  lit = figure._lit(Image.new("RGB", (8, 4), "white"), regions, [0, 1])
  assert (lit[:, :4] == 76).all() and (lit[:, 4:] == 255).all()


def test_captions_and_graphs_show_themselves_as_text():
  graph = data.Graph.from_relations(["<b>", "sofa"], [(0, "<on>", 1)])
  printed = figure.descriptions.printed(graph, (8, 8), True)
  described = inference.Description(
    "a sofa <i>",
    **printed,
    text="A sofa <i>.",
    grounding=[{"words": "a sofa", "object": 1}],
  )
  for html in (x._repr_html_() for x in (graph, printed, described)):
    assert "&lt;on&gt;" in html and "&lt;b&gt;" in html and "<b>" not in html
  assert ">A sofa</span> &lt;i&gt;." in html
  assert json.loads(json.dumps(printed)) == printed
