// Builds the report's scores, its controls, and a card with three figures for each image.
// A figure is its `node` and `show(weights)`, which paints one word's attention or, given
// null, clears it. Text enters the page only as text nodes.
"use strict";

const MOST_RELATIONS = 10, MOST_BARS = 10, MOST_BOXES = 8;
const SVG_TAGS = new Set(["svg", "g", "rect", "path", "text", "title", "mask"]);
let masks = 0;

function make(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const percent = (x) => `${(100 * x).toFixed(1)}%`;
const range = (n) => [...Array(n).keys()];
const best = (values, n) =>
  range(values.length).sort((a, b) => values[b] - values[a]).slice(0, n);
const totals = (rows = []) =>
  (rows[0] ?? []).map((_, i) => rows.reduce((sum, row) => sum + row[i], 0));
// Maps a weight to 0 if it is at most that of uniform attention, and to 1 if it is 1.
const strength = (weights = [], items = weights.length) => weights.map(
  (x) => items > 1 ? Math.max(0, Math.log(x * items) / Math.log(items)) : x);

function objectName(image, i) {
  const label = image.objects[i].label;
  const alike = range(image.objects.length).filter((j) => image.objects[j].label === label);
  return alike.length > 1 ? `${label} ${alike.indexOf(i) + 1}` : label;
}

function regionName(image, i) {
  const {object, label} = image.regions[i];
  if (object !== null) return objectName(image, object);
  return label ? `${label}? (region ${i + 1})` : `region ${i + 1}`;
}

function photoFigure(image) {
  const {photo} = image;
  const frame = make("div", {class: "photo"});
  frame.style.aspectRatio = photo?.aspect ?? 4 / 3;
  frame.append(photo
    ? make("img", {src: photo.url, alt: image.file})
    : make("span", {class: "absent"}, "No photograph"));
  const sides = ([left, top, right, bottom]) => ({
    x: percent(left), y: percent(top),
    width: percent(right - left), height: percent(bottom - top),
  });
  const outline = (box, name, kind) => {
    const {x, y, width, height} = sides(box);
    const node = make("div", {class: `box ${kind}`}, make("span", {}, name));
    node.classList.toggle("late", box[0] > 0.55);
    node.classList.toggle("low", box[1] > 0.08);
    Object.assign(node.style, {left: x, top: y, width, height});
    return node;
  };

  const all = {width: "100%", height: "100%"}, id = `mask${masks++}`;
  const holes = image.regions.map(({box}) => make("rect", sides(box)));
  const shade = make("svg", {class: "shade"},
    make("mask", {id}, make("rect", {...all, fill: "white"}), holes),
    make("rect", {...all, mask: `url(#${id})`}));
  const boxes = make("div");
  frame.append(shade, boxes);
  const objectBox = (i) => outline(image.objects[i].box, objectName(image, i), "nodes");

  function show(weights) {
    shade.classList.toggle("on", Boolean(weights?.regions?.length));
    strength(weights?.regions).forEach((x, i) => holes[i].setAttribute("opacity", x));
    if (weights?.regions?.length) {
      const [i] = best(weights.regions, 1);
      const name = `${regionName(image, i)} · ${Math.round(100 * weights.regions[i])}%`;
      return boxes.replaceChildren(outline(image.regions[i].box, name, "regions"));
    }
    let shown = range(Math.min(image.objects.length, MOST_BOXES));
    const ends = (i) => [image.relations[i][0], image.relations[i][2]];
    if (weights?.nodes?.length) {
      const [i] = best(weights.nodes, 1), objects = image.objects.length;
      shown = i < objects ? [i] : ends(i - objects);
    } else if (weights?.triples?.length) {
      shown = ends(best(weights.triples, 1)[0]);
    }
    boxes.replaceChildren(...shown.filter((i) => image.objects[i].box).map(objectBox));
  }
  return {node: frame, show};
}

// Draws subjects, predicates and objects in three columns, and other objects below them.
function graphFigure(image) {
  const {objects, relations, attention} = image;
  const [onNodes, onTriples] = [totals(attention.nodes), totals(attention.triples)];
  const interest = relations.map(
    (_, i) => (onNodes[objects.length + i] ?? 0) + (onTriples[i] ?? 0));
  const rows = best(interest, MOST_RELATIONS).sort((a, b) =>
    relations[a][0] - relations[b][0] || relations[a][2] - relations[b][2]);
  const ROW = 31, WIDTH = 112, COLUMNS = [2, 154, 306];
  const edges = make("g", {class: "edges"}), pills = [];

  function pill(node, label, column, y) {
    const isObject = node < objects.length, attributes = objects[node]?.attributes ?? [];
    const name = attributes.length ? `${label}: ${attributes.join(", ")}` : label;
    const short = [...name].length > 16 ? `${[...name].slice(0, 15).join("")}…` : name;
    const shape = {x: COLUMNS[column], y: y - 12, width: WIDTH, height: 24};
    const drawn = make("g", {class: isObject ? "object" : "predicate"},
      make("title", {}, name), make("rect", {...shape, rx: isObject ? 5 : 12}),
      make("text", {x: shape.x + WIDTH / 2, y: y + 4.5}, short));
    pills.push([node, drawn]);
  }

  const height = (k, count) => (k + 0.5) * ROW * rows.length / count;
  const [left, right] = [0, 2].map((column) => {
    const ends = rows.map((i) => relations[i][column]);
    // Each object stands near the middle of its relations, so that few edges cross.
    const middle = (j) => ends.indexOf(j) + ends.lastIndexOf(j);
    const order = [...new Set(ends)].sort((a, b) => middle(a) - middle(b));
    order.forEach((j, k) => pill(j, objectName(image, j), column, height(k, order.length)));
    return new Map(order.map((j, k) => [j, height(k, order.length)]));
  });
  const paths = rows.map((i, k) => {
    const [subject, predicate, object] = relations[i], y = height(k, rows.length);
    pill(objects.length + i, predicate, 1, y);
    const curve = (x, from, to) =>
      `M${x} ${from}C${x + 20} ${from} ${x + 16} ${to} ${x + 39} ${to}`;
    const d = curve(COLUMNS[0] + WIDTH, left.get(subject), y)
      + curve(COLUMNS[1] + WIDTH, y, right.get(object)) + "m-5 -4l5 4l-5 4";
    return [i, edges.appendChild(make("path", {d}))];
  });
  const alone = range(objects.length).filter((j) => !left.has(j) && !right.has(j))
    .sort((a, b) => (onNodes[b] ?? 0) - (onNodes[a] ?? 0)).slice(0, 6);
  alone.forEach((j, k) => pill(
    j, objectName(image, j), k % 3, ROW * (rows.length + Math.floor(k / 3) + 0.7)));

  const full = ROW * (rows.length + Math.ceil(alone.length / 3) + 0.3);
  const count = (shown, all, what) =>
    `${shown < all ? `${shown} of ` : ""}${all} ${what}${all === 1 ? "" : "s"}`;
  const drawn = new Set([...left.keys(), ...right.keys(), ...alone]).size;
  const node = make("figure", {class: "graph"},
    make("figcaption", {}, "Scene graph", make("small", {},
      `${count(drawn, objects.length, "object")}, `
      + count(rows.length, relations.length, "relation"))),
    make("svg", {viewBox: `0 0 420 ${full}`}, edges, pills.map(([, drawn]) => drawn)));

  function show(weights) {
    // Uniform attention is spread only over the relations that the triple encoder read.
    const read = onTriples.filter((x) => x > 0).length;
    const [nodes, triples] = [strength(weights?.nodes), strength(weights?.triples, read)];
    for (const [i, drawn] of pills) {
      drawn.style.setProperty("--weight", nodes[i] ?? 0);
      drawn.classList.toggle("strong", nodes[i] > 0.6);
    }
    for (const [i, path] of paths) path.style.setProperty("--weight", triples[i] ?? 0);
  }
  return {node, show};
}

// Draws bars for a word's largest weights or, with no word chosen, for the mean weights.
function barsFigure(image) {
  const triple = ([s, predicate, o]) =>
    `${objectName(image, s)} ${predicate} ${objectName(image, o)}`;
  const names = {
    regions: image.regions.map((_, i) => regionName(image, i)),
    nodes: [...image.objects.map((_, i) => objectName(image, i)),
            ...image.relations.map(triple)],
    triples: image.relations.map(triple),
  };
  const kinds = Object.keys(names).filter((kind) => image.attention[kind]?.length);
  const means = Object.fromEntries(kinds.map((kind) =>
    [kind, totals(image.attention[kind]).map((sum) => sum / image.words.length)]));
  const about = make("small"), list = make("div", {class: "list"});

  function show(weights, word) {
    about.textContent = weights ? `for “${word}”` : "mean over the caption";
    const items = kinds.flatMap((kind) => (weights ?? means)[kind].map(
      (value, i) => ({kind, value, name: names[kind][i]})));
    const shown = best(items.map((item) => item.value), MOST_BARS).map((i) => items[i]);
    shown.sort((a, b) => kinds.indexOf(a.kind) - kinds.indexOf(b.kind));
    list.replaceChildren(...shown.map(({kind, value, name}) => {
      const bar = make("div", {class: `bar ${kind}`, title: name},
        make("span", {}, name), make("b", {}, value.toFixed(2)));
      bar.style.setProperty("--weight", value);
      return bar;
    }));
  }
  const node = kinds.length > 0
    && make("figure", {class: "bars"}, make("figcaption", {}, "Attention", about), list);
  return {node, show};
}

const content = JSON.parse(document.getElementById("content").textContent);
const metricName = (name) => name.replace("Bleu", "BLEU").replace("_", "-");
const number = (x) => x.toLocaleString("en");

function header({title, model, scores, metrics}) {
  const {split, images, decoding, checkpoint} = scores;
  const search = decoding.method === "beam" ? `beam ${decoding.beam_size}` : decoding.method;
  const tile = (name, value) => make("div", {}, make("dt", {}, name), make("dd", {}, value));
  const notes = [
    ...(scores.changes ?? []).map((change) => `Unlike the run: ${change}.`),
    ...Object.entries(scores.unavailable).map(([x, why]) => `${x} did not run: ${why}.`),
    ...(scores.notes ?? []),
  ];
  return [
    make("h1", {}, title),
    make("p", {}, [
      model, `${number(images)} ${split} images`, search,
      `${checkpoint.stage.replace("_", "-")} step ${number(checkpoint.step)}`,
      `${scores.tokenizer} tokeniser`,
    ].join(" · ")),
    make("dl", {}, metrics.map((name) => tile(metricName(name), scores[name].toFixed(3))),
      ...["CHAIRs", "CHAIRi"].filter((x) => x in scores).map((x) => tile(x, percent(scores[x]))),
      tile("Dangling", percent(scores.dangling)),
      tile("Distinct", percent(scores.distinct_captions)),
      ...("novel_captions" in scores ? [tile("Novel", percent(scores.novel_captions))] : []),
      tile("Words used", number(scores.distinct_words))),
    ...(notes.length ? [make("details", {}, make("summary", {}, `Notes (${notes.length})`),
      notes.map((note) => make("p", {}, note)))] : []),
  ];
}

function card(image) {
  const figures = [photoFigure, graphFigure, barsFigure].map((figure) => figure(image));
  const [photo, graph, bars] = figures.map((figure) => figure.node);
  const choice = make("div", {class: "choice"});
  let pinned = null;

  function show(t) {
    const weights = t === null ? null : Object.fromEntries(
      Object.entries(image.attention).map(([kind, rows]) => [kind, rows[t]]));
    for (const figure of figures) figure.show(weights, image.words[t]);
    words.forEach((word, i) => word.setAttribute("aria-pressed", i === t));
    const shares = weights?.choice
      ?? totals(image.attention.choice).map((sum) => sum / image.words.length);
    choice.replaceChildren(...shares.map((share, i) => make(
      "span", {class: image.choice[i]}, `${image.choice[i]} ${Math.round(100 * share)}%`)));
  }

  const words = image.words.map((text, t) => {
    const word = make("button", {class: "word"}, text);
    if (image.choice) {
      const split = make("i", {class: image.choice[1]}, make("i", {class: image.choice[0]}));
      split.firstChild.style.width = percent(image.attention.choice[t][0]);
      word.append(split);
    }
    word.onpointerenter = word.onfocus = () => show(t);
    word.onpointerleave = word.onblur = () => show(pinned);
    word.onclick = () => show(pinned = pinned === t ? null : t);
    return word;
  });
  show(null);

  const shown = content.metrics.filter((name) => !/Bleu_[123]/.test(name));
  return make("article", {"data-id": image.id},
    make("div", {class: "top"},
      make("h2", {}, words.length ? words : "(no words)"), choice),
    make("div", {class: "figures"}, photo, image.objects.length > 0 && graph, bars),
    make("div", {class: "foot"},
      make("ul", {}, image.references.map((text) => make("li", {}, text))),
      make("div", {class: "about"},
        make("p", {}, shown.map((name) => make("span", {}, `${metricName(name)} `,
          make("b", {}, image.scores[name].toFixed(2))))),
        make("p", {}, `${number(image.rank)} of ${number(content.scores.images)} by `
          + metricName(content.rankedBy)),
        make("p", {}, image.file))));
}

function start() {
  document.title = content.title;
  document.querySelector("header").append(...header(content));
  const cards = content.images.map((image) => ({image, node: card(image)}));
  const option = (value, text) => make("option", {value}, text);
  const metric = make("select", {id: "metric", "aria-label": "Metric"},
    content.metrics.map((name) => option(name, metricName(name))));
  const order = make("select", {id: "order", "aria-label": "Order"},
    option(-1, "best first"), option(1, "worst first"));
  metric.value = content.rankedBy;

  function sort() {
    const key = ({image}) => order.value * image.scores[metric.value];
    cards.sort((a, b) => key(a) - key(b));
    document.querySelector("main").replaceChildren(...cards.map(({node}) => node));
  }
  metric.onchange = order.onchange = sort;
  sort();
  const kinds = ["regions", "nodes", "triples"].filter(
    (kind) => content.images.some((image) => image.attention[kind]));
  document.querySelector("nav").append(
    make("span", {}, `${cards.length} images, spread over the ranks. Sort by `, metric, order),
    make("span", {class: "choice"}, kinds.length
      ? ["Point at a word, or click to hold it, for its attention on ",
         ...kinds.map((kind) => make("span", {class: kind}, kind))]
      : "This model has no attention to show."));
}

start();
