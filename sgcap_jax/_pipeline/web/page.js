// The page of `sgcap serve`. Text from users and models is only ever added as text nodes.

const COLOURS = {
  red: "#c92a2a", blue: "#1864ab", green: "#2b8a3e", orange: "#d9480f",
  purple: "#862e9c", teal: "#0b7285", pink: "#a61e4d", yellow: "#997404",
};
const byId = (id) => document.getElementById(id);
const classes = document.body.classList;

let upload = null; // The server's first answer about the photograph, and its file's name.
let objects = []; // Each has a label, attributes, a score, a box and a colour.
let relations = []; // Each has a predicate, a score, and its two `ends` among `objects`.
let isEdited = false;
let edited = null; // The object or relation that was changed last.
let focus = null; // The object or relation that the caption is about.
let answer = null; // The latest description, and the options that gave it.
let newest = 0; // The number of the latest request. Earlier answers are dropped.

function element(tag, properties, ...children) {
  const { colour, shows, ...rest } = properties;
  const node = Object.assign(document.createElement(tag), rest);
  node.append(...children);
  if (colour) node.style.setProperty("--colour", colour);
  if (shows) lightsUp(node, shows);
  return node;
}

// Pointing at a node, or moving to it by keyboard, lights all that show the same objects.
function lightsUp(node, shown) {
  node.shows = shown;
  const light = (lit) => {
    for (const other of document.querySelectorAll(".box, .phrase, button.node")) {
      other.classList.toggle("lit", other.shows.some((x) => lit.includes(x)));
    }
  };
  for (const kind of ["pointerenter", "focusin"]) node.addEventListener(kind, () => light(shown));
  for (const kind of ["pointerleave", "focusout"]) node.addEventListener(kind, () => light([]));
}

async function post(path, body) {
  const response = await fetch(path, { method: "POST", body }).catch(() => {
    throw new Error("The server does not answer. Is `sgcap serve` still running?");
  });
  if (response.ok) return response;
  const reason = await response.json().catch(() => ({}));
  throw new Error(reason.error ?? `The server refused the request (${response.status}).`);
}

// Sends a request, and passes its answer to `use` unless a later request has been sent.
async function ask(path, body, use, onError = () => {}) {
  const number = ++newest;
  classes.add("busy");
  try {
    const described = await (await post(path, body)).json();
    if (number !== newest) return;
    byId("error").textContent = "";
    classes.remove("stale");
    for (const node of document.querySelectorAll("[aria-invalid]")) node.ariaInvalid = null;
    use(described);
  } catch (error) {
    if (number !== newest) return;
    byId("error").textContent = error.message;
    onError();
  } finally {
    if (number === newest) classes.remove("busy");
  }
}

function open(file) {
  if (!file) return;
  if (file.size > model.most_bytes) {
    byId("error").textContent = `${file.name} is over the limit of ${model.most_bytes / 1e6} MB.`;
    return;
  }
  ask("api/photos", file, (described) => {
    upload = { described, name: file.name };
    byId("name").textContent = file.name;
    byId("photo").src = `api/photos/${described.photo}/photo.jpg`;
    byId("frame").style.setProperty("--shape", described.width / described.height);
    byId("welcome").hidden = true;
    document.querySelector("main").hidden = false;
    startOver();
  });
}

function startOver() {
  const { described } = upload;
  objects = [];
  for (const item of structuredClone(described.objects)) addObject(item);
  relations = described.triples.map(({ predicate, score, pair }) => (
    { predicate, score, ends: pair.map((position) => objects[position]) }
  ));
  [isEdited, edited, focus] = [false, null, null];
  newest++;
  byId("error").textContent = "";
  classes.remove("busy", "stale");
  showEditor();
  showGraph();
  showCaption(described, {});
}

// A red car is drawn in red. Other objects take the colour that is used least.
function addObject(item) {
  const uses = (colour) => objects.filter((x) => x.colour === colour).length;
  const words = [...item.label.split(" "), ...item.attributes];
  const named = words.filter((x) => Object.hasOwn(COLOURS, x)).map((x) => COLOURS[x]);
  const [colour] = [...named, ...Object.values(COLOURS)].sort((a, b) => uses(a) - uses(b));
  objects.push({ ...item, colour });
  return objects.at(-1);
}

function nameOf(item) {
  const namesakes = objects.filter((x) => x.label === item.label);
  return namesakes.length > 1 ? `${item.label} ${namesakes.indexOf(item) + 1}` : item.label;
}

function partsOf(item) {
  return item.ends ? [item.ends[0].label, item.predicate, item.ends[1].label] : [item.label];
}

// The model writes about a graph's first new triple, so the latest edit goes first.
function options() {
  const isLatest = (x) => x === edited || x.ends.includes(edited);
  const graph = {
    objects: objects.map(({ label, attributes, score, box }) => ({ label, attributes, score, box })),
    triples: [...relations.filter(isLatest), ...relations.filter((x) => !isLatest(x))].map((x) => {
      const [subject, object] = x.ends.map((end) => objects.indexOf(end));
      return { subject, predicate: x.predicate, object, score: x.score };
    }),
  };
  return {
    ...(isEdited && { graph }),
    ...(focus && { focus: focus.ends ? partsOf(focus) : { label: focus.label } }),
  };
}

function recaption(field) {
  const sent = options();
  showGraph();
  ask(
    `api/photos/${upload.described.photo}/caption`,
    JSON.stringify(sent),
    (described) => showCaption(described, sent),
    () => {
      classes.add("stale");
      if (field) field.ariaInvalid = "true";
    },
  );
}

function edit(item, field) {
  [isEdited, edited, focus] = [true, item, null];
  recaption(field);
}

function steer(item) {
  if (!model.takes_focus) return;
  focus = focus === item ? null : item;
  recaption();
}

function showCaption(described, sent) {
  answer = { described, sent };
  const phrases = [];
  for (const { words, object } of described.grounding) {
    const last = phrases.at(-1);
    if (last?.words === words) last.shows.push(objects[object]);
    else phrases.push({ words, shows: [objects[object]] });
  }
  const pieces = [];
  let rest = described.text;
  for (const { words, shows } of phrases) {
    const letters = words.match(/[\p{L}\p{N}]+/gu) ?? [];
    const pattern = `(?<![\\p{L}\\p{N}])${letters.join("[^\\p{L}\\p{N}]+")}(?![\\p{L}\\p{N}])`;
    const match = new RegExp(pattern, "iu").exec(rest);
    if (!match) continue;
    const properties = { className: "phrase", tabIndex: 0, colour: shows[0].colour, shows };
    pieces.push(rest.slice(0, match.index), element("span", properties, match[0]));
    rest = rest.slice(match.index + match[0].length);
  }
  byId("caption").replaceChildren(...pieces, rest);
  byId("caption").classList.toggle("long", described.text.length > 200);
}

function showGraph() {
  const buttons = () => [...document.querySelectorAll("#nodes button, #triples button")];
  const held = buttons().indexOf(document.activeElement);
  const button = (item, properties, ...children) => element("button", {
    ...properties,
    ariaPressed: model.takes_focus ? String(item === focus) : null,
    onclick: () => steer(item),
  }, ...children);
  const end = (item) => element("span", { className: "node", colour: item.colour }, nameOf(item));
  byId("nodes").replaceChildren(...objects.map((item) => button(
    item,
    { className: "node", colour: item.colour, shows: [item] },
    [...item.attributes, nameOf(item)].join(" "),
  )));
  if (!objects.length) byId("nodes").append("The graph has no objects.");
  byId("triples").replaceChildren(...relations.map((item) => button(
    item,
    { className: "triple", shows: item.ends },
    end(item.ends[0]), ` ${item.predicate} \u2192 `, end(item.ends[1]),
  )));
  buttons()[held]?.focus();
  showBoxes();
  byId("about").hidden = !focus;
  byId("subject").textContent = focus ? partsOf(focus).join(" ") : "";
  byId("reset").hidden = !isEdited;
  for (const option of document.querySelectorAll("#editor option")) {
    option.textContent = nameOf(objects[option.value]);
  }
}

// Small boxes come last, so that they lie on top and can be clicked.
function showBoxes() {
  const { width, height } = upload.described;
  const area = ({ box }) => (box[2] - box[0]) * (box[3] - box[1]);
  const boxed = objects.filter((x) => x.box).sort((a, b) => area(b) - area(a));
  byId("boxes").replaceChildren(...boxed.map((item) => {
    const properties = { className: "box", colour: item.colour, shows: [item], onclick: () => steer(item) };
    const node = element("div", properties, element("span", {}, nameOf(item)));
    const [left, top, right, bottom] = item.box.map((x, i) => (100 * x) / (i % 2 ? height : width));
    node.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
    return node;
  }));
  const taken = []; // A name that would cover an earlier one moves down its box's side.
  for (const name of byId("boxes").querySelectorAll("span")) {
    const start = name.getBoundingClientRect().top;
    for (const other of taken.toSorted((a, b) => a.top - b.top)) {
      const { left, top, right, bottom } = name.getBoundingClientRect();
      const covers = left < other.right && other.left < right && top < other.bottom && other.top < bottom;
      if (covers) name.style.top = `${other.bottom - start + 1}px`;
    }
    taken.push(name.getBoundingClientRect());
  }
}

function showEditor() {
  const field = (ariaLabel, value, change, placeholder = "") => {
    const node = element("input", { ariaLabel, value, placeholder, autocapitalize: "off" });
    node.setAttribute("list", "labels");
    node.onchange = () => edit(change(node.value.trim().toLowerCase()), node);
    return node;
  };
  const choices = () => objects.map((item, value) => element("option", { value }, nameOf(item)));
  const end = (item, side, ariaLabel) => {
    const node = element("select", { ariaLabel }, ...choices());
    node.value = objects.indexOf(item.ends[side]);
    node.onchange = () => {
      item.ends[side] = objects[node.value];
      edit(item);
    };
    return node;
  };
  const remover = (ariaLabel, item, next) => element("button", {
    ariaLabel,
    onclick: () => {
      objects = objects.filter((x) => x !== item);
      relations = relations.filter((x) => x !== item && !x.ends.includes(item));
      showEditor();
      edit(null);
      byId(next).querySelector("input").focus({ preventScroll: true });
    },
  }, "\u2715");

  byId("objects").replaceChildren(...objects.map((item, i) => {
    const attributes = field(`Attributes of object ${i + 1}`, item.attributes.join(", "), (text) => (
      Object.assign(item, { attributes: text.split(",").map((x) => x.trim()).filter(Boolean) })
    ), "attributes");
    attributes.hidden = !model.reads_attributes;
    return element(
      "li",
      { className: "row", colour: item.colour, shows: [item] },
      field(`Name of object ${i + 1}`, item.label, (label) => Object.assign(item, { label })),
      attributes,
      remover(`Delete object ${i + 1}`, item, "new-object"),
    );
  }));
  byId("relations").replaceChildren(...relations.map((item, i) => element(
    "li",
    { className: "row", shows: item.ends },
    end(item, 0, `Subject of relation ${i + 1}`),
    field(`Name of relation ${i + 1}`, item.predicate, (predicate) => Object.assign(item, { predicate })),
    end(item, 1, `Object of relation ${i + 1}`),
    remover(`Delete relation ${i + 1}`, item, "new-relation"),
  )));
  const { subject, object } = byId("new-relation").elements;
  for (const select of [subject, object]) select.replaceChildren(...choices());
  object.selectedIndex = 1;
  byId("new-relation").hidden = objects.length < 2;
}

function onSubmit(id, add) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    const input = byId(id).querySelector("input");
    const item = add(input.value.trim().toLowerCase(), byId(id).elements);
    input.value = "";
    showEditor();
    edit(item);
  };
}

async function download(kind) {
  const { photo, ...described } = answer.described;
  try {
    const content = kind === "json"
      ? new Blob([`${JSON.stringify({ file: upload.name, ...described })}\n`])
      : await (await post(`api/photos/${photo}/drawing.${kind}`, JSON.stringify(answer.sent))).blob();
    const name = `${upload.name.replace(/\.[^.]*$/, "")}.graph.${kind}`;
    const link = element("a", { href: URL.createObjectURL(content), download: name });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  } catch (error) {
    byId("error").textContent = error.message;
  }
}

const model = await (await fetch("api/model")).json();
classes.toggle("steers", model.takes_focus);
byId("steering").hidden = !model.takes_focus;
byId("editor").hidden = !model.reads_graphs;
byId("disobeys").hidden = model.obeys_graphs;
byId("labels").append(...model.labels.map((value) => element("option", { value })));

onSubmit("new-object", (label) => addObject({ label, attributes: [], score: 1, box: null }));
onSubmit("new-relation", (predicate, { subject, object }) => {
  relations.push({ predicate, score: 1, ends: [objects[subject.value], objects[object.value]] });
  return relations.at(-1);
});
byId("reset").onclick = startOver;
byId("whole").onclick = () => steer(focus);
byId("choose").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  open(target.files[0]);
  target.value = "";
};
for (const button of document.querySelectorAll("[data-download]")) {
  button.onclick = () => download(button.dataset.download);
}
document.onpaste = (event) => open(event.clipboardData.files[0]);
document.ondragover = (event) => {
  event.preventDefault();
  classes.add("dragging");
};
document.ondragleave = () => classes.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  classes.remove("dragging");
  open(event.dataTransfer.files[0]);
};
classes.add("ready");
