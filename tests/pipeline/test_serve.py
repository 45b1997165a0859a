"""The server of `sgcap serve`, on a port of its own, and its page in a real browser."""

import concurrent.futures
import dataclasses
import http.client
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading

import pytest
from PIL import Image

from sgcap_jax import inference
from sgcap_jax._pipeline.photos.loading import load_describer
from sgcap_jax._pipeline.web import server, uploads

HOSTILE = "<img src=x onerror=window.hacked=1>"


@pytest.fixture(scope="module")
def photos(grounded):
  """The server's state. It counts the runs of the vision networks."""
  describer = load_describer(grounded.workdir, {}, None, ())
  photos, extract = uploads.Uploads(describer), describer.perception.extract
  photos.warm_up()
  photos.seen = []
  describer.perception.extract = lambda x: photos.seen.append(1) or extract(x)
  return photos


@pytest.fixture(scope="module")
def port(photos):
  with server.listen("127.0.0.1", 0) as listener:
    running = server.make_server(photos, listener, "127.0.0.1")
    (thread := threading.Thread(target=running.run, args=([listener],))).start()
    yield listener.getsockname()[1]
    running.should_exit = True
    thread.join()


def ask(port, path, body=None, **headers):
  connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
  body = json.dumps(body) if isinstance(body, dict) else body
  headers = {name.replace("_", "-"): value for name, value in headers.items()}
  connection.request("GET" if body is None else "POST", path, body, headers)
  response = connection.getresponse()
  is_json = response.headers["Content-Type"] == "application/json"
  return response.status, json.load(response) if is_json else response.read()


def test_eight_clients_at_once_get_what_the_python_api_gives(grounded, port):
  files = [grounded.green.with_name(f"shot{n}.png") for n in range(8)]
  graph = {"objects": [{"label": "disc", "attributes": ["blue"]}]}

  def client(file):
    _, first = ask(port, "/api/photos", file.read_bytes())
    _, edited = ask(port, f"/api/photos/{first['photo']}/caption", {"graph": graph})
    return first, edited, ask(port, f"/api/photos/{first['photo']}/caption", {})[1]

  with concurrent.futures.ThreadPoolExecutor(8) as pool:
    answers = list(pool.map(client, files))
  for file, (first, edited, again) in zip(files, answers, strict=True):
    assert dataclasses.asdict(grounded.captioner(file)).items() <= first.items()
    assert again == first and edited["text"] == "A blue disc lies on a table."
  assert len({first["text"] for first, *_ in answers}) > 2


@pytest.mark.parametrize(
  "headers",
  [
    dict(Host="attacker.invalid"),
    dict(Host="localhost.attacker.invalid:80"),
    dict(Host="192.0.2.1"),
    dict(Origin="http://attacker.invalid"),
    dict(Origin="http://127.0.0.1:1"),
    dict(Origin="null"),
    dict(Sec_Fetch_Site="cross-site"),
  ],
)
def test_other_sites_and_host_names_are_refused(grounded, port, photos, headers):
  before = len(photos.seen)
  assert ask(port, "/api/model", **headers)[0] == 403
  assert ask(port, "/api/photos", grounded.green.read_bytes(), **headers)[0] == 403
  assert len(photos.seen) == before
  assert ask(port, "/api/model", Host="localhost:9000")[0] == 200  # through a tunnel


def test_a_bad_request_gets_a_message_and_the_server_goes_on(grounded, port):
  content = grounded.green.read_bytes()
  caption = f"/api/photos/{ask(port, '/api/photos', content)[1]['photo']}/caption"
  Image.new("RGB", (8, 8)).save(postscript := io.BytesIO(), "EPS")
  for path, body, status, message in [
    ("/api/photos", b"", 400, "no picture"),
    ("/api/photos", str(grounded.green), 400, "no picture"),
    ("/api/photos", postscript.getvalue(), 400, "no picture"),
    ("/api/photos", content[:100], 400, "truncated"),
    ("/api/photos/none/caption", {}, 404, "Send it again"),
    ("/../server.py", None, 404, "Not Found"),
    (caption, "{", 400, "not JSON"),
    (caption, "[" * 100_000, 400, "not JSON"),
    (caption, "[]", 400, "JSON object"),
    (caption, {"photo": str(grounded.green)}, 400, "keys graph, focus"),
    (caption, {"graph": str(grounded.green)}, 400, "graph should have"),
    (caption, {"graph": {"objects": ["zebra"]}}, 400, "zebra.*nearest"),
    (caption, {"graph": {"objects": ["disc"] * 99}}, 400, "at most 4"),
    (caption, {"focus": "zebra"}, 400, "zebra"),
    (caption, {"focus": 3}, 400, "focus"),
  ]:
    answer = ask(port, path, body)
    assert answer[0] == status and re.search(message, answer[1]["error"]), (
      body,
      answer,
    )
  status, answer = ask(port, "/api/photos", b"", Content_Length=str(10**9))
  assert status == 413 and "32 MB" in answer["error"]
  assert ask(port, caption, iter([b" " * 1_000_001]))[0] == 413  # of unstated length
  assert "green" in ask(port, caption, {})[1]["text"]


def test_only_the_latest_photographs_are_kept(grounded, port, monkeypatch):
  content = grounded.green.read_bytes()
  monkeypatch.setattr(uploads, "KEPT", 2)
  ids = [ask(port, "/api/photos", content)[1]["photo"] for _ in range(3)]
  assert [ask(port, f"/api/photos/{x}/photo.jpg")[0] for x in ids] == [404, 200, 200]


@pytest.fixture
def page(browser, port, grounded):
  """The page, with a green disc dropped into it, whose graph is a disc on a table."""
  page, addresses, errors = browser.new_page(), [], []
  page.on("request", lambda request: addresses.append(request.url))
  page.on("pageerror", errors.append)
  page.goto(f"http://127.0.0.1:{port}/")
  page.wait_for_selector("body.ready")
  drop = """([bytes, name]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
  }"""
  page.evaluate(drop, [[*grounded.green.read_bytes()], f"{HOSTILE}.png"])
  assert caption_on(page) == "A green disc lies on a table."
  yield page
  assert not errors and page.evaluate("window.hacked") is None
  assert all(re.match(rf"(blob:)?http://127.0.0.1:{port}/", x) for x in addresses)
  page.close()


def caption_on(page):
  page.wait_for_selector("body:not(.busy) #caption")
  return page.inner_text("#caption")


def enter(page, label, text):
  page.get_by_label(label, exact=True).fill(text)
  page.keyboard.press("Enter")
  return caption_on(page)


def downloaded(page, kind):
  with page.expect_download() as download:
    page.click(f"[data-download={kind}]")
  return download.value.path().read_bytes()


def keep_one_disc(page):
  while page.locator("#objects li").count() > 1:
    page.get_by_label("Delete object 2").click()
  enter(page, "Name of object 1", "table")
  enter(page, "Name of object 1", "disc")


def test_the_page_edits_a_graph_without_seeing_the_photograph_again(
  page, photos, grounded
):
  before = len(photos.seen)
  keep_one_disc(page)
  assert enter(page, "Attributes of object 1", "Blue") == "A blue disc lies on a table."
  enter(page, "New object", "table")
  enter(page, "New relation", "lie on")
  assert page.inner_text("#error") == ""
  described = json.loads(downloaded(page, "json"))
  assert [(x["label"], x["attributes"]) for x in described["objects"]] == [
    ("disc", ["blue"]),
    ("table", []),
  ]
  assert [(x["predicate"], x["pair"]) for x in described["triples"]] == [
    ("lie on", [0, 1])
  ]
  assert grounded.captioner(grounded.green, graph=described).text == caption_on(page)
  assert b">lie on<" in downloaded(page, "svg")
  assert Image.open(io.BytesIO(downloaded(page, "png"))).width >= 800
  page.get_by_label("Delete relation 1").click()
  caption_on(page)
  assert not json.loads(downloaded(page, "json"))["triples"]
  page.click("#reset")
  assert "green" in caption_on(page) and len(photos.seen) == before


def test_a_phrase_lights_its_box_by_pointer_and_by_keyboard(page):
  keep_one_disc(page)
  enter(page, "New object", "table")
  phrase = page.locator(".phrase").first
  assert phrase.inner_text().endswith("disc")
  for point in (phrase.hover, phrase.focus):
    page.hover("h1")
    page.focus("#choose")
    assert not page.locator(".box.lit").count()
    point()
    assert page.locator(".box.lit").all_inner_texts() == ["disc"]


def test_an_object_or_a_triple_steers_the_caption(page):
  keep_one_disc(page)
  enter(page, "New object", "table")
  enter(page, "New relation", "lie on")
  for button, focus in (
    ("#nodes button", {"label": "disc"}),
    (".triple", ["disc", "lie on", "table"]),
  ):
    page.locator(button).first.focus()
    with page.expect_response("**/caption") as answered:
      page.keyboard.press("Enter")
    assert answered.value.request.post_data_json["focus"] == focus
    assert caption_on(page) == answered.value.json()["text"]
    assert page.evaluate("document.activeElement.ariaPressed") == "true"
  page.click("#whole")
  assert page.is_hidden("#about")


def test_the_page_says_what_is_wrong_and_keeps_text_as_text(page, tmp_path):
  page.set_viewport_size({"width": 360, "height": 700})
  assert page.inner_text("#name") == f"{HOSTILE}.png"
  enter(page, "Name of object 1", HOSTILE)
  assert HOSTILE in page.inner_text("#error") and HOSTILE in page.inner_text("#nodes")
  assert page.evaluate("document.documentElement.scrollWidth") == 360
  enter(page, "Name of object 1", "disc")
  assert page.is_hidden("#error")
  for size, message in ((10, "no picture"), (server.MOST_PHOTO_BYTES + 1, "32 MB")):
    (file := tmp_path / "notes.png").write_bytes(bytes(size))
    with page.expect_file_chooser() as chooser:
      page.press("#choose", "Enter")
    chooser.value.set_files(file)
    page.locator("#error", has_text=message).wait_for()


def test_the_command_serves_an_export_on_loopback_until_it_is_stopped(
  sgcap, own_run, tmp_path, lengthy
):
  sgcap("export", f"--workdir={own_run.workdir}", f"--out={tmp_path}")
  command = [sys.executable, "-m", "sgcap_jax.main", "serve", f"--workdir={tmp_path}"]
  with subprocess.Popen(
    [*command, "--port=0"], stdout=subprocess.PIPE, text=True
  ) as process:
    try:
      port = int(re.search(r"http://127\.0\.0\.1:(\d+)/", process.stdout.readline())[1])
      photo, text = next(iter(own_run.captions.items()))
      assert ask(port, "/api/photos", photo.read_bytes())[1]["text"] == text
      assert not ask(port, "/api/model")[1]["reads_graphs"]
    finally:
      os.kill(process.pid, signal.SIGINT)
  assert process.returncode == 128 + signal.SIGINT


def test_a_port_in_use_is_refused_before_a_model_is_loaded():
  with (
    socket.create_server(("127.0.0.1", 0)) as taken,
    pytest.raises(ValueError, match="another --host or --port"),
  ):
    inference.serve("no/such/run/", port=taken.getsockname()[1])
