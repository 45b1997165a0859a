"""Pretrained networks that turn photographs into region features and boxes.

`load_backbone` and `grid_features` go from photographs to a captioner's regions.
Boxes are (left, top, right, bottom) as fractions of the image.
"""

from sgcap_jax._boxes import iou, nms, roi_align
from sgcap_jax.vision._backbones import (
  Backbone,
  grid_extractor,
  grid_features,
  grid_regions,
  load_backbone,
)
from sgcap_jax.vision._convnets import ResNet
from sgcap_jax.vision._detr import Detections, Detr, detect, detr_classes, load_detr
from sgcap_jax.vision._maps import Maps
from sgcap_jax.vision._owl import Owl, OwlBoxes, load_owl, owl_queries
from sgcap_jax.vision._per_image import PerImage
from sgcap_jax.vision._vit import ViT

__all__ = [
  "Backbone",
  "Detections",
  "Detr",
  "Maps",
  "Owl",
  "OwlBoxes",
  "PerImage",
  "ResNet",
  "ViT",
  "detect",
  "detr_classes",
  "grid_extractor",
  "grid_features",
  "grid_regions",
  "iou",
  "load_backbone",
  "load_detr",
  "load_owl",
  "nms",
  "owl_queries",
  "roi_align",
]
