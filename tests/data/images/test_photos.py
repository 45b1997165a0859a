"""Photographs in the forms that cameras and editors save."""

import concurrent.futures
import struct
import threading
import zlib

import numpy as np
import pytest
import runs
from etils.epath import Path
from PIL import ExifTags, Image, ImageOps

from sgcap_jax import UserError
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.prepare import filling
from sgcap_jax._pipeline.sources.perception import Perception
from sgcap_jax.data._images import photo_files, photos
from sgcap_jax.data._io.issues import DataIssues
from sgcap_jax.data._store import digests

GREYS = np.kron([[0, 80], [160, 255]], np.ones((16, 16))).astype(np.uint8)


def turned():
  exif = Image.Exif()
  exif[ExifTags.Base.Orientation] = 6
  return Image.fromarray(np.rot90(GREYS)), "jpg", {"exif": exif}


def see_through():
  image = Image.fromarray(GREYS // 80).convert("P")
  image.putpalette(np.repeat([0, 80, 160, 7], 3).tolist())
  return image


FORMS = {
  "grey": (Image.fromarray(GREYS), "JPG", {}),
  "cmyk": (Image.fromarray(GREYS).convert("CMYK"), "jpg", {}),
  "palette": (Image.fromarray(GREYS).convert("P"), "png", {}),
  "16 bits": (Image.fromarray(GREYS.astype(np.uint16) * 257), "png", {}),
  "transparent": (Image.fromarray(np.dstack([0 * GREYS, 255 - GREYS])), "png", {}),
  "16-bit tiff": (Image.fromarray(GREYS.astype(np.uint16) * 257), "tif", {}),
  "16-bit pgm": (Image.fromarray(GREYS.astype(np.uint16) * 257), "pgm", {}),
  "webp": (Image.fromarray(GREYS), "webp", {"lossless": True}),
  "heic": (Image.fromarray(GREYS).convert("RGB"), "HEIC", {"quality": -1}),
  "transparent palette": (see_through(), "gif", {"transparency": 3}),
  "turned": turned(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels(tmp_path, form):
  image, suffix, options = FORMS[form]
  image.save(path := tmp_path / f"a photo.{suffix}", **options)
  np.testing.assert_allclose(
    photos.squash(photos.load(path), 32, 32), np.dstack([GREYS] * 3), atol=2
  )


def test_values_without_a_known_range_are_refused(tmp_path):
  Image.fromarray(GREYS / np.float32(255)).save(tmp_path / "float.tif")
  with pytest.raises(UserError, match=r"float.tif: 32-bit"):
    photos.load(tmp_path / "float.tif")


def test_a_folder_gives_its_visible_photographs_in_order(tmp_path):
  names = ["a.JPG", "b.heic", "trip/c.webp", "._a.JPG", "notes.txt", ".cache/d.png"]
  names.append("a.graph.png")
  for name in names:
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
  (tmp_path / "trip" / "loop").symlink_to(tmp_path)
  assert photo_files.expand(tmp_path) == [tmp_path / name for name in names[:3]]
  assert photo_files.expand(tmp_path / "notes.txt") == [tmp_path / "notes.txt"]


def test_a_linked_folder_is_followed(tmp_path):
  for name in ("here", "there"):
    (tmp_path / name).mkdir()
  (tmp_path / "there" / "a.jpg").touch()
  (tmp_path / "here" / "link").symlink_to(tmp_path / "there")
  assert photo_files.expand(tmp_path / "here") == [tmp_path / "here" / "link" / "a.jpg"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_every_orientation_is_applied_once_as_pillow_does(tmp_path, suffix):
  for orientation in range(1, 9):
    exif, path = Image.Exif(), tmp_path / f"{orientation}.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(GREYS[:24]).convert("RGB").save(path, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path))
    np.testing.assert_array_equal(photos.upright(photos.load(path)), expected)


def test_a_mistyped_exif_tag_does_no_harm(tmp_path):
  # Little-endian TIFF: orientation 6, and the horizontal resolution as the text "72".
  tags = struct.pack("<HHHIIHHI4sI", 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)
  turned()[0].save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
  np.testing.assert_allclose(
    photos.load(tmp_path / "a.jpg").convert("L"), GREYS, atol=2
  )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_heic_is_turned_once(tmp_path, orientation):
  stored, exif = Image.fromarray(GREYS[:24]).convert("RGB"), Image.Exif()
  exif[ExifTags.Base.Orientation] = orientation
  stored.save(tmp_path / "a.png", exif=exif)
  stored.save(path := tmp_path / "a.heic", exif=exif.tobytes(), quality=-1)
  np.testing.assert_allclose(photos.load(path), photos.load(tmp_path / "a.png"), atol=2)
  assert photos.lies_on_its_side(path) == (orientation > 4)


def test_heic_without_its_extra_names_the_extra(tmp_path, monkeypatch):
  monkeypatch.setattr(photos, "READS_HEIF", False)
  (path := Path(tmp_path, "a.HEIC")).write_bytes(b"unknown to Pillow")
  with pytest.raises(UserError, match="the extra `heif`"):
    photos.load(path)


FIRST_RELEASE = photos.PixelRules("full", reduce_jpegs=False)


def widened(values, bits):
  return (values.astype(np.uint16) << (bits - 8)) | (2 ** (bits - 8) // 3)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_16_bit_grey_is_scaled_to_the_bits_that_it_uses(tmp_path, suffix, bits):
  Image.fromarray(values := widened(GREYS, bits)).save(path := tmp_path / f"a.{suffix}")
  np.testing.assert_array_equal(photos.load(path), np.dstack([GREYS] * 3))
  full = photos.load(path, rules=FIRST_RELEASE).convert("L")
  np.testing.assert_array_equal(full, values >> 8)


@pytest.mark.parametrize(
  ("place", "value"),
  [
    (np.s_[7, 9], 65535),
    (np.s_[7, 9], 9000),
    (np.s_[:3], 65535),
    (np.s_[7, :6], 40000),
  ],
  ids=["saturated", "hot", "label", "cluster"],
)
def test_stray_16_bit_values_change_no_other_pixel(tmp_path, place, value):
  greys = np.random.default_rng(0).integers(256, size=(90, 110), dtype=np.uint8)
  values = widened(greys, 12)
  values[place], greys[place] = value, 255
  Image.fromarray(values).save(path := tmp_path / "a.png")
  np.testing.assert_array_equal(photos.load(path).convert("L"), greys)
  darkened = photos.load(path, rules=photos.PixelRules("extremes")).convert("L")
  np.testing.assert_array_equal(darkened, values >> (value.bit_length() - 8))


def test_a_saturated_background_is_white_and_not_stray(tmp_path):
  values = np.full((40, 40), 65535, np.uint16)
  values[10:20, 10:20] = 8000
  Image.fromarray(values).save(path := tmp_path / "a.png")
  np.testing.assert_array_equal(photos.load(path).convert("L"), values >> 8)


def deep_png(values):
  kind = {2: 4, 3: 2, 4: 6}[values.shape[2]]
  rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
  head = b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, kind, 0, 0, 0)
  return b"\x89PNG\r\n\x1a\n" + b"".join(
    struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x))
    for x in (head, b"IDAT" + zlib.compress(rows), b"IEND")
  )


def deep_tiff(values, deflate=False, more=()):
  data = values.astype("<u2").tobytes()
  data = zlib.compress(data) if deflate else data
  height, width, channels = values.shape
  tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 273: 8}
  tags |= {262: 2 if channels > 1 else 1, 277: channels, 279: len(data), **dict(more)}
  entries = (struct.pack("<HHII", tag, 3, 1, tags[tag]) for tag in sorted(tags))
  directory = struct.pack("<H", len(tags)) + b"".join(entries) + bytes(4)
  return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


COLOURS = np.dstack([GREYS, GREYS.T // 2, GREYS[::-1] // 3])
OPAQUE = np.full_like(GREYS, 2**16 - 1, np.uint16)
DEEP_COLOURS = {
  "png": deep_png,
  "png with alpha": lambda x: deep_png(np.dstack([x, OPAQUE])),
  "tiff": deep_tiff,
  "deflated tiff": lambda x: deep_tiff(x, deflate=True),
  "turned tiff": lambda x: deep_tiff(np.rot90(x), more={274: 6}),
  "ppm": lambda x: b"P6 32 32 65535\n" + x.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("form", DEEP_COLOURS)
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_16_bit_colours_are_scaled_together(tmp_path, form, bits):
  (path := tmp_path / "a").write_bytes(DEEP_COLOURS[form](widened(COLOURS, bits)))
  np.testing.assert_array_equal(photos.load(path), COLOURS)
  with Image.open(path) as stored:
    np.testing.assert_array_equal(photos.upright(stored), COLOURS)


DEEP_GREYS = {
  "with alpha": lambda x: deep_png(np.dstack([x, OPAQUE])),
  "signed": lambda x: deep_tiff(x[..., None].astype(int) - 1024, more={339: 2}),
  "white is zero": lambda x: deep_tiff(4095 - x[..., None], more={262: 0}),
}


@pytest.mark.parametrize("form", DEEP_GREYS)
def test_a_scanners_other_greys_are_scaled(tmp_path, form):
  (path := tmp_path / "a").write_bytes(DEEP_GREYS[form](widened(GREYS, 12)))
  np.testing.assert_array_equal(photos.load(path).convert("L"), GREYS)


def test_a_raw_file_is_listed_and_refused_though_it_has_a_thumbnail(tmp_path):
  paths = [Path(tmp_path, name) for name in ("a.CR2", "a.JPG", "b.dng", "c.nef")]
  for path in paths:
    Image.fromarray(GREYS).save(path, "TIFF")
  assert photo_files.expand(tmp_path) == paths
  with pytest.raises(UserError, match=r"b\.dng: it is a camera's raw file"):
    photos.load(paths[2])
  images = {"a": {"file_name": "a", "split": "train"}}
  assert photo_files.search(Path(tmp_path), images) == ({"a": paths[1]}, {})


@pytest.fixture(scope="module")
def large(tmp_path_factory):
  """A JPEG that is 2,100 by 2,500 when it is upright."""
  image, _, options = turned()
  path = Path(tmp_path_factory.mktemp("large"), "large.jpg")
  image.resize((2500, 2100), Image.Resampling.NEAREST).save(path, **options)
  return path


@pytest.mark.parametrize(
  ("decoding", "decoded", "whole"),
  [
    (photos.Decoding(224), (1050, 1250), (2100, 2500)),
    (photos.Decoding(224, turn=False), (1250, 1050), (2500, 2100)),
    (photos.Decoding(1100), (2100, 2500), (2100, 2500)),
    (photos.Decoding(224, FIRST_RELEASE), (2100, 2500), (2100, 2500)),
  ],
)
def test_a_large_jpeg_is_decoded_at_the_size_needed(large, decoding, decoded, whole):
  photo = decoding.load(large)
  assert (photo.image.size, photo.size) == (decoded, whole)


def test_large_photographs_are_decoded_by_one_thread(tmp_path):
  Image.new("1", (4100, 4000)).save(path := tmp_path / "a.png")

  def thread(_):
    return photos.Decoding(32).read(path, lambda image: threading.get_ident())

  with concurrent.futures.ThreadPoolExecutor(3) as pool:
    assert len(set(pool.map(thread, range(3)))) == 1


@pytest.mark.parametrize("rules", [FIRST_RELEASE, photos.DEFAULT_RULES])
def test_only_photographs_that_decode_otherwise_get_new_records(tmp_path, large, rules):
  paths = {"large": large} | {x: Path(tmp_path, f"{x}.png") for x in ("deep", "plain")}
  Image.fromarray(widened(GREYS, 12)).save(paths["deep"])
  Image.fromarray(GREYS).save(paths["plain"])
  config = runs.tiny_config({f"data.{k}": v for k, v in rules._asdict().items()})
  extractor = Perception(Sources.of(config), None, None)
  store = filling.fill_stores(extractor, paths, Path(tmp_path), "")[extractor.regions]
  hashes = digests.of_files(list(paths.values()), None)
  is_same = [
    a == b for a, b in zip(store.fingerprint.inputs.values(), hashes, strict=True)
  ]
  assert is_same == [rules == FIRST_RELEASE, rules == FIRST_RELEASE, True]
  for row, path in enumerate(paths.values()):
    regions = extractor.extract([extractor.load(path)])[0].regions
    np.testing.assert_allclose(regions["features"], store[row]["features"], atol=2e-3)
  assert extractor.load(large).size == (2100, 2500)


def test_two_photographs_with_one_name_are_both_named(tmp_path):
  root = Path(tmp_path)
  (root / "images").mkdir()
  for name, other in {"copy": "x", "rival": "y", "listed": "y"}.items():
    (root / f"{name}.jpg").write_text("x")
    (root / "images" / f"{name}.jpg").write_text(other)
  listed = "copy.jpg", "rival.jpg", "listed.jpg", "images/listed.jpg"
  images = {name: {"file_name": name, "split": "train"} for name in listed}
  found, problems = photo_files.search(root, images)
  assert found == {name: root / name for name in listed if name != "rival.jpg"}
  assert f"{root}/rival.jpg and {root}/images/rival.jpg are" in problems["rival.jpg"]


def test_without_any_photograph_the_advice_is_not_to_skip_them_all(tmp_path):
  images = {x: {"file_name": f"{x}.jpg", "split": "train"} for x in "ab"}
  with pytest.raises(UserError, match="This run needs photographs") as error:
    photo_files.locate(Path(tmp_path), images, "captions.csv", DataIssues(skips=False))
  assert "skip_bad" not in str(error.value)
  (tmp_path / "a.jpg").touch()
  with pytest.raises(UserError, match=r"b\.jpg is not under.*skip_bad"):
    photo_files.locate(Path(tmp_path), images, "captions.csv", DataIssues(skips=False))
