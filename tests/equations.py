"""The captioners' equations in NumPy float64: one image, no padding, plain loops."""

import jax
import numpy as np


def sigmoid(x):
  return 1 / (1 + np.exp(-x))


def relu(x):
  return np.maximum(x, 0)


def log_softmax(x):
  return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def affine(p, x):
  return x @ p["kernel"] + p.get("bias", 0)


def project(p, vectors):
  return [relu(affine(p["affine"], x)) for x in vectors]


def mean(vectors, width):
  return np.mean(vectors, axis=0) if len(vectors) else np.zeros(width)


def lstm(layers, inputs, c):
  """One matrix for the whole concatenated input, as the papers write it."""
  kernel = np.concatenate([p["kernel"] for p in layers])
  bias = sum(p.get("bias", 0) for p in layers)
  i, f, o, g = np.split(np.concatenate(inputs) @ kernel + bias, 4)
  c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
  return sigmoid(o) * np.tanh(c), c


def attend(p, items, query, activation=np.tanh):
  if not len(items):
    return np.zeros(len(p["key"]["kernel"]))
  u = affine(p["query"], query)
  scores = np.array([p["w"] @ activation(affine(p["key"], z) + u) for z in items])
  return sum(a * z for a, z in zip(np.exp(log_softmax(scores)), items, strict=True))


def relations(graph):
  return [(*graph.pairs[e], e) for e in np.flatnonzero(graph.relation_mask)]


def triples(p, encoder, graph):
  by_labels = {}
  for s, o, e in relations(graph):
    vectors = graph.label_vectors[s], graph.predicate_vectors[e], graph.label_vectors[o]
    labels = graph.labels[s], graph.predicates[e], graph.labels[o]
    by_labels.setdefault(labels, vectors)

  def pool(vectors):
    if encoder.pooling != "lstm":
      return getattr(np, encoder.pooling)(vectors, axis=0)
    h = c = np.zeros_like(vectors[0])
    for x in vectors:
      h, c = lstm([p["word_gates"], p["recurrent_gates"]], [x, h], c)
    return h

  return [pool(vectors) for vectors in by_labels.values()][: encoder.count]


def gcn(p, encoder, graph):
  objects = np.flatnonzero(graph.object_mask)
  h = {i: p["embed"]["embedding"][graph.labels[i]] for i in objects}
  boxes = {i: graph.boxes[i] for i in objects}
  edges = []  # sender, receiver, direction, type
  for s, o, e in relations(graph):
    node = f"relation {e}"
    h[node] = p["embed"]["embedding"][graph.predicates[e]]
    both = graph.boxes[[s, o]]
    boxes[node] = [*both.min(axis=0)[:2], *both.max(axis=0)[2:]]
    edges += [(s, node, "forward", 0), (node, o, "forward", 1)]
    edges += [(node, s, "reverse", 2), (o, node, "reverse", 3)]
  edges += [(node, node, "self", None) for node in h]
  for layer in range(encoder.layers):
    w, sums = p[f"layer{layer}"], dict.fromkeys(h, 0)
    for u, v, direction, kind in edges:
      message = h[u] @ w[direction]["kernel"] + (0 if kind is None else w["b"][kind])
      if encoder.gated:
        score = h[u] @ w[f"{direction}_gate"]["kernel"]
        message *= sigmoid(score + (0 if kind is None else w["c"][kind]))
      sums[v] = sums[v] + message
    h = {node: relu(total) for node, total in sums.items()}
  return [np.concatenate([h[node], boxes[node]]) for node in h]


def hierarchical(p, model, regions, graph, words):
  variant, layers = model.variant, [p["word_gates"], p["recurrent_gates"]]
  h = c = np.zeros(model.hidden)
  if variant == "nic":
    h, c = lstm(layers, [*project(p["project_image"], [regions.whole]), h], c)
  for word in words:
    k = []
    if "obj" in variant:
      o = project(p["project_objects"], regions.features[regions.mask])
      k.append(attend(p["attend_objects"], o, h))
    if "rel" in variant:
      r = project(p["project_triples"], triples(p.get("encoder"), model.encoder, graph))
      k.append(attend(p["attend_triples"], r, h))
    if variant == "obj+rel-a":
      k = [attend(p["attend_modalities"], k, h)]
    h, c = lstm(layers, [p["embedding"]["embedding"][word], h, *k], c)
    yield affine(p["logits"], h)


def two_layers(p, model, means, contexts, words):
  h1 = c1 = h2 = c2 = np.zeros(model.hidden)
  first = [p["image_gates"], p["word_gates"], p["first_gates"]]
  for word in words:
    h1, c1 = lstm(first, [*means, p["embedding"]["embedding"][word], h2, h1], c1)
    h2, c2 = lstm([p["second_gates"]], [h1, *contexts(h1), h2], c2)
    yield affine(p["logits"], h2)


def cascade(p, model, regions, graph, words):
  means = []
  if "i" in model.variant:
    v = np.hstack([regions.features, regions.boxes])[regions.mask]
    means.append(mean(v, v.shape[1]))
  if "g" in model.variant:
    f = gcn(p["encoder"], model.encoder, graph)
    means.append(mean(f, model.encoder.hidden + 4))

  def contexts(h1):
    found = [attend(p["attend_nodes"], f, h1, relu)] if "g" in model.variant else []
    if "i" in model.variant:
      found.append(attend(p["attend_regions"], v, np.concatenate([h1, *found]), relu))
    return found

  return two_layers(p, model, means, contexts, words)


def combined(p, model, regions, graph, words):
  means = []
  if regions:
    v = regions.features[regions.mask]
    if model.normalize:
      v = [(x - x.mean()) / np.sqrt(x.var() + 1e-6) for x in v]
    v = project(p["project_regions"], v)
    means.append(mean(v, model.hidden))
  if graph:
    f = project(p["project_nodes"], gcn(p["encoder"], model.encoder, graph))
    r = project(p["project_triples"], triples(None, model.triple_encoder, graph))
    means.append(mean(f, model.hidden))

  def contexts(h1):
    found = []
    if graph:
      views = [attend(p["attend_nodes"], f, h1), attend(p["attend_triples"], r, h1)]
      found.append(attend(p["attend_views"], views, h1))
    if regions:
      found.append(attend(p["attend_regions"], v, np.concatenate([h1, *found])))
    return found

  return two_layers(p, model, means, contexts, words)


def logits(model, params, inputs, image, words):
  """[len(words), V] after reading each of `words`, for one image of a batch."""

  def wide(x):
    return np.asarray(x, np.float64 if x.dtype.kind == "f" else None)

  function = {
    "HierarchicalCaptioner": hierarchical,
    "CascadeCaptioner": cascade,
    "CombinedCaptioner": combined,
  }[type(model).__name__]
  regions, graph = jax.tree.map(lambda x: wide(x[image]), inputs)
  return np.array([*function(jax.tree.map(wide, params), model, regions, graph, words)])
