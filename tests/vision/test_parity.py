"""Our networks against the libraries whose weights they load."""

import jax
import numpy as np
import pytest
import safetensors.numpy

from sgcap_jax import data, decoding, defaults, experiment, vision
from sgcap_jax._pipeline import peft_files
from sgcap_jax.data._images import photos

WHY = "needs PyTorch: install the extra `parity`"
torch, torchvision, timm, transformers = (
  pytest.importorskip(name, reason=WHY)
  for name in ("torch", "torchvision", "timm", "transformers")
)
DETR = "facebook/detr-resnet-50"


@pytest.fixture(autouse=True)
def _inference():
  torch.manual_seed(0)
  with torch.no_grad():
    yield


def as_torch(pixels):
  tensor = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
  mean, std = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
  return torchvision.transforms.functional.normalize(tensor, mean, std)


def assert_close(name, found, expected):
  expected = expected.numpy()
  print(f"{name}: off by {np.abs(found - expected).max():.1e} in {expected.max():.1f}")
  assert expected.std() > 0.01
  np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


def last_map(name, pixels):
  found = jax.jit(lambda net: net(pixels).last)(vision.load_backbone(name))
  return np.moveaxis(np.asarray(found), -1, 1)


def noise(size):
  return np.random.default_rng(0).integers(0, 256, (1, size, size, 3), np.uint8)


def saved(model, folder):
  tensors = {name: x.numpy() for name, x in model.state_dict().items()}
  safetensors.numpy.save_file(tensors, folder / "model.safetensors")
  return folder


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_real_resnets_on_real_photographs(downloads, real_photos, name):
  pixels = np.stack([photos.squash(photos.load(p), 224, 300) for p in real_photos[:4]])
  model = timm.create_model(name, pretrained=True).eval()
  expected = model.forward_features(as_torch(pixels))
  assert_close(name, last_map(f"timm/{name}", pixels), expected)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
@pytest.mark.parametrize("name", ["resnet18", "resnet101"])
def test_random_resnets(tmp_path, library, name):
  make = timm.create_model if library == "timm" else torchvision.models.get_model
  model = make(name)
  for layer in model.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):
      layer.weight.uniform_(0.2, 0.6)  # timm starts some at zero, which hides a block.
      layer.bias.normal_(0, 0.1)
      layer.momentum = 0.9
  model(torch.randn(2, 3, 96, 96))  # Sets the running means and variances.
  trunk = torch.nn.Sequential(*list(model.eval().children())[:-2])
  expected = trunk(as_torch(noise(96)))
  assert_close(name, last_map(saved(model, tmp_path), noise(96)), expected)


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_random_vgg_up_to_fc7(tmp_path, library):
  make = timm.create_model if library == "timm" else torchvision.models.get_model
  model, pixels = make("vgg16").eval(), noise(224)
  for name, parameter in model.named_parameters():
    fan_in = parameter[0].numel()
    parameter.normal_(0, 0.1 if name.endswith("bias") else (2 / fan_in) ** 0.5)
  pool5 = model.features(as_torch(pixels))
  if library == "timm":
    fc7 = model.forward_head(pool5, pre_logits=True)
  else:
    fc7 = model.classifier[:-1](pool5.flatten(1))

  @jax.jit
  def ours(backbone):
    maps = backbone.image_maps(pixels[0])
    return maps.last, backbone.describe_whole(maps)[None]

  last, features = ours(vision.load_backbone(saved(model, tmp_path)))
  (tmp_path / "model.safetensors").unlink()  # It takes half a gigabyte.
  assert_close("pool5", np.moveaxis(last, -1, 0), pool5[0])
  assert_close("fc7", features, fc7)


@pytest.mark.parametrize(
  "name",
  [
    "google/siglip2-base-patch16-224",
    "google/siglip-base-patch16-224",
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
  ],
)
def test_real_vision_transformers_on_real_photographs(downloads, real_photos, name):
  backbone, model = (
    vision.load_backbone(name),
    transformers.AutoModel.from_pretrained(name),
  )
  images = [photos.load(path) for path in real_photos[:2]]
  # Their PyTorch resizing rounds some pixels otherwise than Pillow's.
  processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
  whole = dict(size=dict(height=224, width=224), do_center_crop=False)
  theirs = processor(images, return_tensors="pt", **whole).pixel_values
  expected = getattr(model, "vision_model", model).eval()(theirs)
  pixels = np.stack([backbone.resize(image, 224) for image in images])
  maps = jax.jit(vision.Backbone.__call__)(backbone, pixels)
  found, tokens = (
    maps.fine.reshape(2, -1, maps.fine.shape[-1]),
    expected.last_hidden_state,
  )
  assert_close(name, found, tokens[:, -found.shape[1] :])
  pooled = tokens[:, 0] if backbone.module.class_token else expected.pooler_output
  assert_close("pooled", maps.pooled, pooled)


def test_real_vgg_up_to_fc7(downloads, real_photos):
  pixels = photos.squash(photos.load(real_photos[0]), 224, 224)
  model = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
  fc7 = model.forward_head(model.features(as_torch(pixels[None])), pre_logits=True)
  whole = jax.jit(lambda net: net.describe_whole(net.image_maps(pixels)))
  assert_close("fc7", whole(vision.load_backbone("timm/vgg16.tv_in1k")), fc7[0])


def test_real_detr_on_real_photographs(downloads, real_photos):
  # In float64: on unsure queries, its own float32 logits are off by nearly 1e-3.
  model = transformers.DetrForObjectDetection.from_pretrained(DETR).eval().double()
  module, params = vision.load_detr(DETR)
  for path, shape in zip(
    real_photos, [(384, 256), (320, 480), (333, 500)], strict=False
  ):
    pixels = photos.squash(photos.load(path), *shape)[None]
    expected = model(pixel_values=as_torch(pixels.astype(float)))
    found = jax.jit(module.apply)({"params": params}, pixels / np.float32(255))
    boxes = torchvision.ops.box_convert(expected.pred_boxes, "cxcywh", "xyxy")
    assert_close("logits", found.logits, expected.logits)
    assert_close("boxes", found.boxes, boxes)
  names = [model.config.id2label[i].lower() for i in range(91)]
  assert vision.detr_classes(DETR) == names


def test_real_owl_vit_on_real_photographs(downloads, real_photos):
  name = "google/owlvit-base-patch32"
  texts = [
    f"a photo of a {x}" for x in ("person", "toilet", "kitchen", "bicycle", "cat")
  ]
  model = transformers.OwlViTForObjectDetection.from_pretrained(name).eval()
  processor = transformers.OwlViTProcessor.from_pretrained(name, backend="pil")
  owl, queries = vision.load_owl(name), vision.owl_queries(texts, name)
  for image in map(photos.load, real_photos[:3]):
    expected = model(**processor(text=[texts], images=image, return_tensors="pt"))
    found = jax.jit(vision.Owl.__call__)(owl, owl.resize(image, 768))
    boxes = torchvision.ops.box_convert(expected.pred_boxes[0], "cxcywh", "xyxy")
    assert_close("boxes", found.boxes, boxes)
    likeliest = expected.logits[0].max(1).values.topk(20).indices
    assert_close(
      "logits", found.logits(queries)[likeliest.numpy()], expected.logits[0, likeliest]
    )
    probabilities = jax.nn.sigmoid(found.logits(queries))
    np.testing.assert_allclose(probabilities, expected.logits[0].sigmoid(), atol=1e-3)


@pytest.mark.parametrize("is_adapted", [False, True])
def test_real_smolvlm_on_real_photographs(downloads, real_photos, tmp_path, is_adapted):
  peft = pytest.importorskip("peft", reason=WHY)
  config = defaults.pretrained()
  name = config.regions.backbone
  model = transformers.AutoModelForImageTextToText.from_pretrained(
    name, dtype=torch.float32
  )
  captioning = experiment.load_pretrained({"train.dtype": "float32"})
  params = captioning.init(jax.random.key(0), data.random_batch(1))
  if is_adapted:
    rng = np.random.default_rng(0)
    params = jax.tree.map(
      lambda x: np.float32(x + rng.normal(0, 0.01, x.shape)), params
    )
    peft_files.write(config, params, tmp_path)
    model = peft.PeftModel.from_pretrained(model, tmp_path / peft_files.FOLDER)
  processor = transformers.AutoProcessor.from_pretrained(
    name, do_image_splitting=False, backend="pil"
  )
  turn = [{"type": "image"}, {"type": "text", "text": captioning.model.prompt}]
  prompt = processor.apply_chat_template(
    [{"role": "user", "content": turn}], add_generation_prompt=True
  )
  grids = vision.grid_features(vision.load_backbone(name), real_photos[:3])
  merged, no_params = captioning.merged(params)

  @jax.jit
  def outputs(frozen, regions):
    decoder = merged.with_constants({"frozen": frozen}).decoder(no_params)
    encoding = decoder.encode(regions, None)
    tokens = decoding.greedy(decoder, encoding, max_length=16)
    return tokens[0], decoding.teacher_forced_logits(decoder, encoding, tokens[None])[
      0, 0
    ]

  for file, grid in zip(real_photos, grids, strict=False):
    inputs = processor(text=prompt, images=[photos.load(file)], return_tensors="pt")
    expected = model.eval().generate(
      **inputs, max_new_tokens=16, output_logits=True, return_dict_in_generate=True
    )
    stored = jax.tree.map(lambda x: x[None], grid)
    tokens, logits = jax.device_get(outputs(merged.frozen, stored))
    answer = expected.sequences[0, inputs.input_ids.shape[1] :]
    text = processor.decode(answer, skip_special_tokens=True).strip()
    assert merged.model.base.tokens.decode(tokens) == text
    theirs = torch.cat(expected.logits)[:, :-1]  # The last one is the end token's.
    largest = theirs.abs().max().item()
    assert_close("logits", logits[: len(theirs), 4:-1] / largest, theirs / largest)


def test_roi_align_and_nms_are_torchvisions():
  rng = np.random.default_rng(0)
  features = rng.standard_normal((9, 13, 5), np.float32)
  boxes = np.sort(rng.random((60, 2, 2), np.float32), axis=1).reshape(-1, 4)
  cells = torch.tensor(boxes * np.float32([13, 9, 13, 9]))
  maps = torch.tensor(features).permute(2, 0, 1)[None]
  expected = torchvision.ops.roi_align(maps, [cells], 7, sampling_ratio=2, aligned=True)
  assert_close(
    "bins", vision.roi_align(features, boxes, 7), expected.permute(0, 2, 3, 1)
  )

  scores = rng.random(60, np.float32)
  kept, mask = vision.nms(jax.numpy.asarray(boxes), scores, 0.3, 60)
  assert (
    kept[mask].tolist()
    == torchvision.ops.nms(cells, torch.tensor(scores), 0.3).tolist()
  )
