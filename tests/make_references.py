"""Writes `references.json`: what the original libraries make of `random_networks`.

  pip install -e '.[parity]'
  python tests/make_references.py

It imports nothing of sgcap_jax. Arrays are sampled with their channels last.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import random_networks as networks
import timm
import tiny_smolvlm
import torch
import torchvision
import transformers


def normalized(pixels):
  tensor = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
  mean, std = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
  return torchvision.transforms.functional.normalize(tensor, mean, std)


def loaded(model, tensors):
  model.load_state_dict({name: torch.from_numpy(x) for name, x in tensors.items()})
  return model.eval()


def resnets():
  for name, layout in networks.RESNETS.items():
    model = torchvision.models.get_model(name)
    model.fc = torch.nn.Identity()
    layers = list(loaded(model, networks.resnet(*layout)).children())
    fine = torch.nn.Sequential(*layers[:-3])(normalized(networks.pixels(64, 90)))
    yield f"{name}.fine", fine.permute(0, 2, 3, 1)
    yield f"{name}.last", model.layer4(fine).permute(0, 2, 3, 1)


def vgg16():
  tensors, image = networks.vgg16(), normalized(networks.pixels(224, 224))
  model = torchvision.models.vgg16()
  model.classifier = model.classifier[:-1]
  fc7 = loaded(model, tensors)(image)
  of_timm = loaded(timm.create_model("vgg16", num_classes=0), networks.as_timm(tensors))
  torch.testing.assert_close(of_timm(image), fc7, atol=1e-3, rtol=0)
  yield "vgg16.fine", model.features[:-1](image).permute(0, 2, 3, 1)
  yield "vgg16.last", model.features(image).permute(0, 2, 3, 1)
  yield "vgg16.fc7", fc7


def detr():
  config = transformers.DetrConfig(
    backbone="resnet18", use_pretrained_backbone=False, **networks.DETR
  )
  with tempfile.TemporaryDirectory() as folder:
    model, report = transformers.DetrForObjectDetection.from_pretrained(
      networks.write_detr(Path(folder)), config=config, output_loading_info=True
    )
    assert not any(report.values()), report
    found = model.eval()(pixel_values=normalized(networks.pixels(96, 150)))
  yield "detr.logits", found.logits
  yield "detr.boxes", torchvision.ops.box_convert(found.pred_boxes, "cxcywh", "xyxy")


def vits():
  """At their own size, and at one for which the positions are interpolated."""
  imagenet = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
  of_dino = dict(zip(("image_mean", "image_std"), imagenet, strict=True))
  classes = {
    "siglip": (transformers.SiglipVisionModel, transformers.SiglipImageProcessor()),
    "clip": (transformers.CLIPVisionModel, transformers.CLIPImageProcessor()),
    "dinov2": (transformers.Dinov2Model, transformers.BitImageProcessor(**of_dino)),
    "vit": (transformers.ViTModel, None),
  }
  for kind, (network, processor) in classes.items():
    with tempfile.TemporaryDirectory() as folder:
      networks.write_vit(Path(folder), kind)
      options = {"add_pooling_layer": False} if kind == "vit" else {}
      model, report = network.from_pretrained(
        folder, output_loading_info=True, **options
      )
      assert not any(report.values()), report
      processor = processor or transformers.ViTImageProcessor.from_pretrained(folder)
      for height, width in ((64, 64), (96, 48)):
        whole = dict(do_resize=False, do_center_crop=False, return_tensors="pt")
        pixels = processor(networks.pixels(height, width)[0], **whole).pixel_values
        options = {} if kind == "dinov2" else {"interpolate_pos_encoding": True}
        found = model.eval()(pixel_values=pixels, **options)
        tokens = found.last_hidden_state[:, -height * width // 256 :]
        pooled = found.last_hidden_state[:, 0] if kind == "vit" else found.pooler_output
        yield f"{kind}.{height}.fine", tokens.reshape(1, height // 16, width // 16, -1)
        yield f"{kind}.{height}.pooled", pooled


def owls():
  """The small one, at two sizes, and the published one."""
  with tempfile.TemporaryDirectory() as folder:
    small, published = networks.write_owl(Path(folder)), "google/owlvit-base-patch32"
    for name, place, side in (
      ("owl.64", small, 64),
      ("owl.96", small, 96),
      ("owl.real", published, 768),
    ):
      model, report = transformers.OwlViTForObjectDetection.from_pretrained(
        place, output_loading_info=True
      )
      assert not any(report.values()), report
      tokenizer = transformers.CLIPTokenizer.from_pretrained(
        place, pad_token="<|endoftext|>"
      )
      texts = tokenizer(
        networks.OWL_TEXTS,
        padding="max_length",
        max_length=16,
        truncation=True,
        return_tensors="pt",
      )
      processor = transformers.OwlViTImageProcessor(do_resize=False)
      pixels = processor(networks.pixels(side, side)[0], return_tensors="pt")
      outputs = model.eval()(**texts, **pixels, interpolate_pos_encoding=side == 96)
      yield f"{name}.logits", outputs.logits[0]
      yield (
        f"{name}.boxes",
        torchvision.ops.box_convert(outputs.pred_boxes[0], "cxcywh", "xyxy"),
      )


def smolvlm():
  """The logits of the answers in `TURNS`, and a greedy one, with and without LoRA."""
  with tempfile.TemporaryDirectory() as folder:
    model, report = transformers.Idefics3ForConditionalGeneration.from_pretrained(
      tiny_smolvlm.write(Path(folder)), output_loading_info=True
    )
    assert not any(report.values()), report
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
  image = processor(
    [[tiny_smolvlm.photograph()]], do_image_splitting=False, return_tensors="pt"
  )
  code = tiny_smolvlm.tokenizer()

  def prompt(question):
    marks = f"<fake_token_around_image><global-img>{'<image>' * 4}"
    turn = f"{marks}<fake_token_around_image>{question}<end_of_utterance>"
    return code.encode(f"<|im_start|>User:{turn}\nAssistant:").ids

  def outputs(name, model):
    for number, (question, answer) in enumerate(tiny_smolvlm.TURNS):
      asked, said = prompt(question), code.encode(f" {answer}").ids
      logits = model(input_ids=torch.tensor([asked + said]), **image).logits
      yield f"{name}.logits{number}", logits[0, len(asked) - 1 :, :256]
    ids = torch.tensor([prompt(tiny_smolvlm.INSTRUCTION)])
    written = model.generate(input_ids=ids, **image, max_new_tokens=12, do_sample=False)
    yield f"{name}.greedy", written[0, ids.shape[1] :]

  yield from outputs("smolvlm", model.eval())
  settings = peft.LoraConfig(
    r=tiny_smolvlm.RANK,
    lora_alpha=tiny_smolvlm.ALPHA,
    target_modules=r"model\.text_model\..*_proj",
  )
  adapted = peft.get_peft_model(model, settings)
  tensors = {name: torch.tensor(x) for name, x in tiny_smolvlm.adapter().items()}
  assert tensors.keys() == peft.get_peft_model_state_dict(adapted).keys()
  peft.set_peft_model_state_dict(adapted, tensors)
  yield from outputs("smolvlm.lora", adapted.eval())


def boxes():
  features, boxes, scores = map(torch.tensor, networks.boxes_on_a_map())
  cells, maps = boxes * torch.tensor([13, 9, 13, 9]), features.permute(2, 0, 1)[None]
  bins = torchvision.ops.roi_align(maps, [cells], 7, sampling_ratio=2, aligned=True)
  yield "roi_align", bins.permute(0, 2, 3, 1)
  yield "iou", torchvision.ops.box_iou(boxes, boxes)
  yield "nms", torchvision.ops.nms(boxes, scores, 0.3)


@torch.no_grad()
def main():
  libraries = torch, torchvision, timm, transformers, peft
  found = {"made_with": {x.__name__: x.__version__ for x in libraries}}
  for name, x in (
    *resnets(),
    *vgg16(),
    *detr(),
    *vits(),
    *owls(),
    *smolvlm(),
    *boxes(),
  ):
    values = [float(f"{value:.6g}") for value in networks.sample(x)]
    found[name] = {"shape": list(np.shape(x)), "values": values}
  lines = (f"  {json.dumps(name)}: {json.dumps(x)}" for name, x in found.items())
  networks.REFERENCES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
  main()
