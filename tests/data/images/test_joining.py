"""No image silently gets another's features, graph or references."""

import json

import numpy as np
import pytest
import runs
import writers
from PIL import Image

from sgcap_jax import UserError

CROSSED = "image_id,file_name,caption\n1,2.jpg,a dog runs by\n2,1.jpg,a cat sits down\n"


def features(root, names):
  """Each holds its position."""
  (folder := root / "cocobu_att").mkdir()
  for number, name in enumerate(names):
    np.savez(folder / f"{name}.npz", feat=np.full((1, 2), number, "f4"))
  return folder


def joined(root, kind, files, **settings):
  found = writers.records(root, kind, files, **{"data.source": "custom"} | settings)
  field = "whole" if kind == "regions" else "labels"
  return {i: record[field][0] for i, record in found.items()}


def graph_lines(root, *entries):
  graphs = (
    x | {"objects": [{"label": f"n{n}"}], "relations": []}
    for n, x in enumerate(entries)
  )
  (root / "graphs.jsonl").write_text("\n".join(map(json.dumps, graphs)))
  return root / "graphs.jsonl"


def test_ids_and_names_that_disagree_need_a_choice(tmp_path):
  (tmp_path / "captions.csv").write_text(CROSSED)
  files = features(tmp_path, [1, 2])
  with pytest.raises(UserError, match=r"disagree.*regions\.join_by=id, or =file_name"):
    joined(tmp_path, "regions", files)
  for way, expected in {"id": {"1": 0, "2": 1}, "file_name": {"1": 1, "2": 0}}.items():
    assert joined(tmp_path, "regions", files, **{"regions.join_by": way}) == expected


def test_a_graph_with_both_names_must_agree_with_itself(tmp_path):
  (tmp_path / "captions.csv").write_text("image,caption\n1.jpg,A\n2.jpg,B\n")
  files = graph_lines(
    tmp_path, *(dict(image_id=i, file_name=f"{3 - i}.jpg") for i in (1, 2))
  )
  with pytest.raises(UserError, match=r"graphs\.join_by"):
    joined(tmp_path, "graphs", files)


def test_results_go_by_a_tables_ids(tmp_path, sgcap, no_java):
  results = [
    dict(image_id=1, caption="a dog runs by"),
    dict(image_id=2, caption="a cat sits down"),
  ]
  flags = f"--results={runs.write(tmp_path / 'r.json', results)}", "--metrics=ROUGE_L"
  by_name = "image,caption\nCOCO_val2014_000000000001.jpg,a dog runs by\n"
  for text in (CROSSED, by_name + "COCO_val2014_000000000002.jpg,a cat sits down\n"):
    (tmp_path / "c.csv").write_text(text)
    assert sgcap("score", *flags, f"--references={tmp_path}/c.csv")["ROUGE_L"] == 1


def test_folders_tell_namesakes_apart_and_case_does_not_count(tmp_path):
  rows = "".join(
    f"{name},A\n" for name in ("cats/1.jpg", "dogs/1.jpg", "Fox.JPG", "val/2.jpg")
  )
  (tmp_path / "captions.csv").write_text("image,caption\n" + rows)
  names = ("/old/dogs/1.jpg", "/old/cats/1.jpg", "fox.jpg", "train/2.jpg")
  files = graph_lines(tmp_path, *({"file_name": name} for name in names))
  found = joined(tmp_path, "graphs", files, **{"graphs.missing": "empty"})
  assert found == {"dogs/1": "n0", "cats/1": "n1", "Fox": "n2"}


def test_bare_numbers_could_be_cocos_or_visual_genomes(tmp_path):
  (tmp_path / "captions.csv").write_text("image_id,caption\n1,A\n2,B\n3,C\n")
  (files := tmp_path / "genome").mkdir()
  writers.scene_graphs(files, images := writers.invent(0))
  with pytest.raises(UserError, match="by their coco_id and by their file_name"):
    joined(tmp_path, "graphs", files)
  found = joined(tmp_path, "graphs", files, **{"graphs.join_by": "coco_id"})
  assert found == {str(x["id"]): x["labels"][0] for x in images}


def test_ones_own_ids_in_cocos_layout_are_not_cocos(tmp_path):
  images = writers.invent(0)
  writers.coco(tmp_path, [x | {"name": f"cat {x['id']}.jpg"} for x in images])
  (files := tmp_path / "genome").mkdir()
  writers.scene_graphs(files, images)
  with pytest.raises(UserError, match="No graph in"):
    joined(tmp_path, "graphs", files)


def test_another_data_sets_imgids_are_refused(tmp_path):
  image = dict(split="train", sentences=[{"raw": "A dog"}])
  images = [image | dict(imgid=i, filename=f"x{i}.jpg") for i in range(3)]
  runs.write(tmp_path / "dataset_flickr8k.json", {"images": images})
  files = features(tmp_path, range(9))
  with pytest.raises(UserError, match="may be of another data set"):
    joined(tmp_path, "regions", files)
  found = joined(tmp_path, "regions", files, **{"regions.join_by": "imgid"})
  assert found == {"x0": 0, "x1": 1, "x2": 2}


def test_listed_images_without_captions_are_counted(tmp_path, sgcap):
  writers.coco(tmp_path, images := writers.invent(0))
  (tmp_path / "karpathy_val_images.txt").write_text("1\n")
  (tmp_path / "karpathy_test_images.txt").write_text("2\n8\n9\n")
  files = writers.tsv(tmp_path / "features", images)
  handled = writers.prepared(tmp_path, "regions", files).issues.handled
  assert handled["images in the test list without captions: left out"]["count"] == 2


def test_a_turned_photograph_gives_no_size(tmp_path):
  (tmp_path / "captions.csv").write_text("image,caption\n1.jpg,A\n")
  (exif := Image.Exif())[274] = 6
  Image.new("RGB", (400, 300)).save(tmp_path / "1.jpg", exif=exif)
  files = features(tmp_path, [1])
  (tmp_path / "cocobu_box").mkdir()
  np.save(tmp_path / "cocobu_box/1.npy", np.array([[0, 0, 300, 200]], "f4"))
  with pytest.raises(UserError, match="EXIF"):
    joined(tmp_path, "regions", files)


def test_boxes_under_another_name_are_not_dropped(tmp_path):
  (tmp_path / "captions.csv").write_text("image,caption\n1.jpg,A\n")
  line = dict(image_id=1, objects=[dict(label="a", bbox=[0, 0, 1, 1])], relations=[])
  with pytest.raises(UserError, match="has 'bbox'"):
    joined(tmp_path, "graphs", runs.write(tmp_path / "graphs.jsonl", line))
