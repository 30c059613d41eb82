import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fedort import InputError
from fedort.core.signature import Field
from fedort.data.loading import load
from fedort.data.sources import read
from tests.support.data import arrays, classifier, inferred, schema

RGB = classifier(3, 4, 4)


def put(folder, name, picture, **options):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    picture.save(folder / name, **options)
    return folder


def test_every_mode_and_size_gives_the_colour_that_one_sees(tmp_path):
    grey = Image.new("RGB", (9, 5), (51, 51, 51))
    put(tmp_path, "b/rgb.PNG", grey)
    put(tmp_path, "b/grey.JPEG", grey.convert("L").resize((300, 200)))
    put(tmp_path, "b/palette.gif", grey.quantize())
    put(tmp_path, "b/cmyk.tiff", grey.convert("CMYK"))
    put(tmp_path, "b/deep.png", Image.fromarray(np.full((2, 3), 51 * 257, np.uint16)))
    put(tmp_path, "b/2024/veiled.png", Image.new("RGBA", (1, 1), (0, 0, 0, 204)))
    put(tmp_path, "a/really-a-png.jpg", grey, format="PNG")
    for stray in (".DS_Store", "b/.DS_Store", "b/._rgb.PNG", "b/Thumbs.db", "b/notes.txt", "labels.csv"):
        (tmp_path / stray).write_bytes(b"\0")
    put(tmp_path, "__MACOSX/b/rgb.png", grey)
    for signature in (RGB, classifier(1, 4, 4), classifier(4, 6, 3), classifier(5, 5)):
        x, y = arrays(tmp_path, signature)
        np.testing.assert_allclose(x, np.full((7, *signature[0].shape), 0.2), atol=1e-6)
        assert y.tolist() == [0] + [1] * 6
    assert read(tmp_path).notes(schema(), RGB)[0].endswith(": b/notes.txt, labels.csv")


def test_exif_rotation_is_applied(tmp_path):
    upright = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(3, 2) * 40)
    exif = Image.Exif()
    exif[0x0112] = 6
    put(tmp_path, "0/a.png", upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    np.testing.assert_array_equal(arrays(tmp_path, classifier(3, 2), scale=1)[0][0], upright)


def test_channel_order_layout_and_normalisation(tmp_path):
    put(tmp_path, "0/a.png", Image.new("RGB", (5, 5), (255, 51, 0)))
    x, _ = arrays(tmp_path, classifier(3, 2, 2), channels="bgr", mean=[0, 0.1, 0.5], std=[1, 0.1, 0.25])
    np.testing.assert_allclose(x[0, :, 0, 0], [0, 1, 2], rtol=1e-6)
    x, _ = arrays(tmp_path, classifier(None, None, 3), image_size=[2, 6], scale=2, mean=[10, 2, 0])
    assert (x.shape, x[0, 0, 0].tolist()) == ((1, 2, 6, 3), [500, 100, 0])
    assert arrays(tmp_path, classifier(3, 3, 3), layout="channels-last")[0][0, 0, 0, 0] == 1
    assert arrays(tmp_path, classifier(12), image_size=2)[0][0, :5].round(1).tolist()[:4] == [1] * 4
    whole = (Field("x", "uint8", (1, 1, 3)), RGB[1])
    assert arrays(tmp_path, whole, layout="channels-last")[0].tolist() == [[[[255, 51, 0]]]]


def test_cropping_keeps_the_middle(tmp_path):
    put(tmp_path, "0/a.png", Image.fromarray(np.uint8([[0, 0, 255, 255, 0, 0]] * 2)))
    assert arrays(tmp_path, classifier(2, 2), resize="crop")[0].min() == 1
    assert arrays(tmp_path, classifier(2, 2))[0].max() < 0.5


def test_a_site_that_lacks_a_class_numbers_the_others_alike(tmp_path):
    north = put(tmp_path / "north", "Dog/a.png", Image.new("L", (1, 1)))
    south = put(tmp_path / "south", "cat/a.png", Image.new("L", (1, 1)))
    shared = inferred(RGB, north, south)
    assert [load(site, RGB, schema=shared).arrays["target"].tolist() for site in (north, south)] == [[1], [0]]
    with pytest.raises(InputError, match=r"north.Dog: 'Dog' is not one of data\.classes: cat, cow"):
        arrays(north, RGB, classes=["cat", "cow"])


def test_pictures_beyond_the_budget_are_read_only_when_taken(tmp_path):
    for shade in range(4):
        put(tmp_path, f"{shade % 2}/{shade}.png", Image.new("L", (2, 2), shade))
    held, streamed = load(tmp_path, RGB), load(tmp_path, RGB, budget=0)
    assert held.stream is None and held.digest() == streamed.digest()
    (tmp_path / "1" / "3.png").unlink()
    part = streamed.select(np.array([2, 3, 1]))
    np.testing.assert_array_equal(part.take(np.array([2, 0])).arrays["x"], held.arrays["x"][[1, 2]])
    with pytest.raises(InputError, match=r"3\.png: the picture cannot be read: No such file"):
        part.take(np.array([1]))


def claiming(side, png):
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda png: b"", "not a picture"),
        (lambda png: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a picture"),
        (lambda png: png[: len(png) // 2], "cannot be read"),
        (lambda png: claiming(12_000, png), "decompression bomb"),
        (lambda png: claiming(100_000, png), "decompression bomb"),
    ],
)
def test_a_broken_picture_is_named(tmp_path, spoil, message):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (30, 30, 3), np.uint8))
    put(put(tmp_path, "0/good.png", noise), "1/bad.png", noise)
    (tmp_path / "1" / "bad.png").write_bytes(spoil((tmp_path / "1" / "bad.png").read_bytes()))
    with pytest.raises(InputError, match=rf"1.bad\.png: .*{message}"):
        arrays(tmp_path, RGB)


def test_a_model_must_say_what_size_it_wants(tmp_path):
    put(tmp_path, "0/a.png", Image.new("L", (1, 1)))
    with pytest.raises(InputError, match=r"set data\.image_size"):
        arrays(tmp_path, classifier(3, None, None))
    with pytest.raises(InputError, match=r"takes \(3, 4, 4\), which is not a picture of 8 by 8"):
        arrays(tmp_path, RGB, image_size=8)
    with pytest.raises(InputError, match="subfolder for each class"):
        read(tmp_path / "0")
