import io
import struct
import zlib

import numpy as np
import pytest
import simplejpeg
from pictures import encoded, gap, photo, random_box, upright
from PIL import Image, ImageFile, PngImagePlugin

from infeed import CenterCrop, DataLossError, Dataset, RandomResizedCrop
from infeed.formats.images import scan
from infeed.image import decode

KINDS = {
    "jpeg": encoded(photo()),
    "jpeg 4:4:4": encoded(photo(), subsampling=0),
    "jpeg 4:2:2": encoded(photo(), subsampling=1),
    "jpeg rgb": encoded(photo(), keep_rgb=True),
    "jpeg grey": encoded(photo().convert("L")),
    "jpeg cmyk": encoded(Image.merge("CMYK", [*photo().split(), photo(seed=1).convert("L")])),
    "jpeg progressive": encoded(photo(), progressive=True),
    "jpeg restarts": encoded(photo(), restart_marker_blocks=2),
    "jpeg metadata": encoded(photo(), orientation=1, comment=encoded(photo(8, 8)), icc_profile=b"?" * 99),
    "png": encoded(photo(), "PNG"),
    "png grey": encoded(photo().convert("L"), "PNG"),
    "png 1-bit": encoded(photo().convert("1"), "PNG"),
    "png grey alpha": encoded(photo().convert("LA"), "PNG"),
    "png alpha": encoded(Image.merge("RGBA", [*photo().split(), photo(seed=1).convert("L")]), "PNG"),
    "png palette": encoded(photo().quantize(20), "PNG", transparency=bytes(range(20))),
    "webp": encoded(photo(), "WEBP"),
    "webp lossless alpha": encoded(photo().convert("RGBA"), "WEBP", lossless=True),
}
JPEG = encoded(photo(200, 120), quality=90)
FILTERS = {
    "nearest": Image.NEAREST,
    "bilinear": Image.BILINEAR,
    "bicubic": Image.BICUBIC,
    "lanczos": Image.LANCZOS,
}
pytestmark = pytest.mark.filterwarnings("error")


def png(width, height, bits, colour, lines):
    header = struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(b"\0" + line for line in lines)), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks
    )


def patched(data, marker, offset, new):
    start = data.index(marker) + offset
    return data[:start] + new + data[start + len(new) :]


def cropped(image, box):
    top, left, bottom, right = box
    return image.crop((left, top, right, bottom))


@pytest.fixture(autouse=True)
def cut_even_small_pictures(monkeypatch):
    monkeypatch.setattr(scan, "FEW_PIXELS", 0)


@pytest.fixture
def decoded_shapes(monkeypatch):
    """The size of each picture that libjpeg is asked for."""
    shapes, original = [], simplejpeg.decode_jpeg

    def spy(data, *arguments, buffer, **options):
        shapes.append(buffer.shape[:2])
        return original(data, *arguments, buffer=buffer, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", spy)
    return shapes


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_pillows_pixels(kind):
    data, expected = KINDS[kind], upright(KINDS[kind])
    pixels = decode(data)
    assert gap(pixels, expected).max() == 0
    assert pixels.flags.writeable and pixels.flags.c_contiguous
    assert gap(decode(data, crop=CenterCrop(0.5)), expected.crop((21, 15, 63, 45))).max() == 0
    assert gap(decode(data, size=(20, 31)), expected.resize((31, 20), Image.BILINEAR)).max() <= 1
    assert gap(decode(data, size=(12, 12)), expected.resize((12, 12), Image.BILINEAR)).mean() < 3


@pytest.mark.parametrize(("colour", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_16_bits_are_scaled(colour, channels):
    line = np.array([0, 0x0101, 0x8080, 0xFFFF], ">u2").repeat(channels).tobytes()
    assert decode(png(4, 1, 16, colour, [line])).tolist() == [[[value] * 3 for value in (0, 1, 128, 255)]]


@pytest.mark.parametrize(("colour", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_unchanged_keeps_16_bits(colour, channels):
    values = np.random.default_rng(0).integers(1 << 16, size=(3, 4, channels)).astype(">u2")
    found = decode(png(4, 3, 16, colour, [line.tobytes() for line in values]), mode="unchanged")
    assert found.dtype == np.uint16 and found.tolist() == values.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_grey_and_unchanged_modes_give_pillows_pixels(kind):
    data, stored = KINDS[kind], Image.open(io.BytesIO(KINDS[kind]))
    unchanged = np.atleast_3d(np.asarray(stored).astype(np.uint8))
    assert gap(decode(data, mode="unchanged"), unchanged).max() == 0
    assert gap(decode(data, mode="unchanged", crop=CenterCrop(0.5)), unchanged[15:45, 21:63]).max() == 0
    # A JPEG's own grey plane differs from the grey of its colours where those were clipped.
    assert gap(decode(data, mode="L"), np.atleast_3d(upright(data).convert("L"))).mean() < 0.1


def test_palette_indices_are_never_blended():
    indices = decode(KINDS["png palette"], mode="unchanged")
    assert np.array_equal(decode(KINDS["png palette"], mode="unchanged", size=(20, 28)), indices[1::3, 1::3])


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("size", [(60, 84), (23, 37), (131, 97), (1, 1), (7, 200)])
def test_resizing_is_close_to_pillows(interpolation, size):
    found = decode(KINDS["png"], size=size, interpolation=interpolation)
    differences = gap(found, photo().resize(size[::-1], FILTERS[interpolation]))
    if interpolation == "nearest":
        # A centre that lies exactly between two pixels may go either way.
        assert np.median(differences) == 0
    else:
        # Pillow also clips between its two passes.
        assert differences.mean() < 0.3 and differences.max() <= (1 if interpolation == "bilinear" else 8)


def test_fine_stripes_become_grey():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (100, 50)))
    assert gap(decode(encoded(stripes, "PNG"), size=9), np.full((9, 9, 3), 128)).max() <= 4


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (2, 3), (4, 4), (5, 9), (17, 16)])
def test_tiny_images(shape):
    image = Image.new("RGB", shape[::-1], (90, 90, 90))
    for data in (encoded(image), encoded(image, "PNG")):
        assert gap(decode(data), image).max() == 0
        for size in (1, 2, 5):
            for crop in (None, CenterCrop(0.1), RandomResizedCrop()):
                assert np.unique(decode(data, size=size, crop=crop, rng=np.random.default_rng(0))) == [90]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_crops_and_flips_are_of_the_upright_picture(kind, orientation):
    data, crop = encoded(photo(), kind, orientation), RandomResizedCrop((0.3, 0.8))
    whole = upright(data)
    assert gap(decode(data), whole).max() == 0
    for seed in range(4):
        rng = np.random.default_rng(seed)
        expected = cropped(whole, random_box(crop, whole.size[::-1], rng))
        expected = expected.transpose(Image.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else expected
        assert gap(decode(data, crop=crop, flip=True, rng=np.random.default_rng(seed)), expected).max() == 0
        found = decode(data, size=(30, 22), crop=crop, flip=True, rng=np.random.default_rng(seed))
        assert gap(found, expected.resize((22, 30), Image.BILINEAR)).max() <= 1


@pytest.mark.parametrize("orientation", [1, 6])
def test_every_way_to_store_an_orientation_is_read_as_pillow_reads_it(orientation):
    xmp = f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()
    files = [encoded(photo(), xmp=xmp)]
    for mark, order in ((b"II", "<"), (b"MM", ">")):
        for kind, value in ((3, "Hxx"), (4, "I")):
            entries = struct.pack(f"{order}HIHHHI{value}I", 42, 8, 1, 0x0112, kind, 1, orientation, 0)
            files.append(encoded(photo(), exif=b"Exif\0\0" + mark + entries))
    for data, row in zip(files, Dataset.from_tensor_slices(files).decode_image(size=70), strict=True):
        assert upright(data).size == ((84, 60) if orientation == 1 else (60, 84))
        assert gap(row, upright(data).resize((70, 70), Image.BILINEAR)).max() <= 1


def test_only_the_blocks_around_the_crop_are_decoded(decoded_shapes):
    assert gap(decode(JPEG, crop=CenterCrop(0.1)), upright(JPEG).crop((54, 90, 66, 110))).max() == 0
    assert decoded_shapes == [(32, 32)]


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize(
    "options",
    [
        {"quality": 10, "optimize": True},
        {"quality": 100, "subsampling": 0},
        {"quality": 95, "subsampling": 1, "optimize": True},
        {"restart_marker_blocks": 3},
        {"restart_marker_rows": 1, "quality": 99},
    ],
    ids=str,
)
def test_a_crop_is_exactly_that_part_of_the_whole(decoded_shapes, mode, options):
    pixels = np.array(photo(147, 163))
    pixels[40:90, :70], pixels[100:] = np.random.default_rng(0).integers(256, size=(50, 70, 3)), 255
    data, crop = encoded(Image.fromarray(pixels).convert(mode), **options), RandomResizedCrop((0.0001, 0.2))
    whole = upright(data)
    for seed in range(60):
        found = decode(data, crop=crop, rng=np.random.default_rng(seed))
        assert gap(found, cropped(whole, random_box(crop, (147, 163), np.random.default_rng(seed)))).max() == 0
    assert (147, 163) not in decoded_shapes


def test_a_second_picture_after_the_end_does_not_stop_the_cropping(decoded_shapes):
    assert (
        gap(decode(JPEG + KINDS["jpeg"], crop=CenterCrop(0.1)), decode(JPEG, crop=CenterCrop(0.1))).max() == 0
    )
    assert decoded_shapes == [(32, 32)] * 2


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_every_small_size_and_quality_gives_pillows_pixels(subsampling):
    rng = np.random.default_rng(subsampling)
    for height, width in zip(range(1, 41), rng.permutation(40) + 5, strict=True):
        # The extremes overshoot, so that samples and colours are clipped.
        pixels = rng.choice(np.array([0, 90, 255], np.uint8), (height, width, 3))
        options = {"quality": int(rng.integers(1, 101)), "optimize": height % 2 == 0}
        data = encoded(Image.fromarray(pixels), subsampling=subsampling, **options)
        whole, crop = upright(data), RandomResizedCrop((0.001, 0.1))
        assert gap(decode(data), whole).max() == 0
        for seed in range(20):
            expected = cropped(whole, random_box(crop, (height, width), np.random.default_rng(seed)))
            assert gap(decode(data, crop=crop, rng=np.random.default_rng(seed)), expected).max() == 0


@pytest.mark.parametrize(
    "file", [JPEG, KINDS["jpeg 4:4:4"], KINDS["jpeg grey"], KINDS["jpeg restarts"]], ids=range(4)
)
def test_altered_data_is_accepted_only_if_libjpeg_accepts_it(file, monkeypatch):
    def accepted(data):
        try:
            return decode(data, size=8).size > 0
        except DataLossError:
            return False

    rng, start = np.random.default_rng(0), file.index(b"\xff\xc4")
    files = [np.frombuffer(file, np.uint8).copy() for _ in range(200)]
    for data in files:
        data[rng.integers(start, len(data))] ^= 1 << rng.integers(8)
    found = list(map(accepted, files))
    monkeypatch.setattr(scan, "FEW_PIXELS", 1 << 40)
    assert found == list(map(accepted, files)) and 0 < sum(found) < len(files)


def test_a_crop_that_reaches_missing_data_is_an_error():
    with pytest.raises(DataLossError):
        decode(JPEG[:2000] + b"\xff\xd9", crop=CenterCrop(0.2))


@pytest.mark.parametrize(("size", "reduction"), [(200, 1), (100, 2), (50, 4), (25, 8)])
def test_a_large_photo_is_decoded_at_a_reduced_scale(decoded_shapes, size, reduction):
    data = encoded(photo(803, 1001), orientation=6, quality=90)
    whole = upright(data)
    side = round(size / 0.7)
    resized = whole.resize((side, side * 1001 // 803), Image.BILINEAR)
    top, left = (round((each - size) / 2) for each in resized.size[::-1])
    expected = cropped(resized, (top, left, top + size, left + size))
    differences = gap(decode(data, size=size, crop=CenterCrop(0.7)), expected)
    assert differences.mean() < 1 and differences.max() <= 8
    assert 562 <= decoded_shapes[0][1] * reduction < 562 + 100


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_image_is_an_error_whatever_pillow_is_told(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = KINDS[kind]
    for length in range(12, len(data) - 12, len(data) // 40):
        with pytest.raises(DataLossError, match="damaged or cut short"):
            decode(data[:length], crop=CenterCrop(0.1))


@pytest.mark.parametrize(
    "data",
    [
        JPEG[:3000] + b"\xff\xd9",
        JPEG[:2000] + JPEG[4000:],
        KINDS["jpeg progressive"].replace(b"\xff\xc4", bytes(range(99)) + b"\xff\xc4"),
        JPEG[:3000] + b"\xff\xd3" + JPEG[3002:],
        patched(JPEG, b"\xff\xc4", 5, b"\xfe" * 16),
        patched(JPEG, b"\xff\xc0", 5, bytes(2)),
        KINDS["jpeg restarts"].replace(b"\xff\xd2", b"\xff\xd5"),
        KINDS["jpeg progressive"][:1500] + b"\xff\xd9",
        KINDS["png"][:5000] + b"?" + KINDS["png"][5001:],
        # A harmless quirk must not hide what follows it.
        patched(JPEG[:3000] + b"\xff\xd9", b"\xff\xda", 11, bytes(3)),
        patched(patched(JPEG, b"\xff\xc4", 21, b"\x6d"), b"\xff\xda", 11, bytes(3)),
        patched(KINDS["jpeg progressive"], b"\xff\xda", 13, b"\x02").replace(
            b"\xff\xda\x00\x08", b"\xff\xda\x00\x09"
        ),
    ],
    ids=range(12),
)
def test_damage_is_an_error(data):
    with pytest.raises(DataLossError):
        decode(data)


@pytest.mark.parametrize("kind", ["jpeg", "jpeg progressive", "jpeg metadata", "png palette", "webp"])
def test_altered_bytes_give_pixels_or_a_clear_error(kind):
    rng = np.random.default_rng(0)
    for _ in range(150):
        data = np.frombuffer(KINDS[kind], np.uint8).copy()
        data[rng.integers(min(len(data), 700), size=2)] = rng.integers(256, size=2)
        try:
            assert decode(data, size=9, crop=RandomResizedCrop(), rng=rng).shape == (9, 9, 3)
        except (DataLossError, ValueError) as error:
            assert "image" in str(error)


@pytest.mark.parametrize(
    "data",
    [
        JPEG + b"a video, or other trailing data",
        JPEG[:-2] + bytes(500) + b"\xff\xd9",
        JPEG[:-2] + b"spare bytes!" * 99 + b"\xff\xd9",
        JPEG.replace(b"\xff\xdb", b"stray\xff\xff\xdb", 1),
        patched(JPEG, b"JFIF", 5, b"\x07"),
        patched(JPEG, b"\xff\xda", 11, bytes(3)),
        JPEG[:2] + b"\xff\xe1\x00\x0cExif\0\0junk" + JPEG[2:],
        bytearray(JPEG),
    ],
    ids=["trailer", "zeros", "spare", "stray", "version", "scan", "exif", "bytearray"],
)
def test_harmless_quirks_are_read(data):
    assert gap(decode(data), upright(JPEG)).max() == 0
    assert gap(decode(data, crop=CenterCrop(0.5)), upright(JPEG).crop((30, 50, 90, 150))).max() == 0


def test_an_odd_order_of_progressive_scans_is_read():
    data = patched(KINDS["jpeg progressive"], b"\xff\xda", 13, b"\x02")
    assert gap(decode(data), upright(data)).max() == 0


@pytest.mark.parametrize("kind", ["BMP", "GIF", "TIFF", "PPM", "TGA", "JPEG2000", "ICO", "QOI", "AVIF"])
def test_other_formats_give_pillows_pixels(kind):
    Image.init()
    if kind not in Image.SAVE:
        pytest.skip(f"this Pillow cannot write {kind}")
    data = encoded(photo(), kind, orientation=6)
    assert gap(decode(data), upright(data)).max() == 0
    with pytest.raises((DataLossError, ValueError), match="image"):
        decode(data[: len(data) * 3 // 4])


def test_large_png_metadata_is_passed_over():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * 1_200_000, zip=True)
    for options in ({"pnginfo": text}, {"icc_profile": bytes(1_200_000)}):
        data = encoded(photo(), "PNG", orientation=3, **options)
        assert gap(decode(data), photo().rotate(180)).max() == 0


def test_a_rare_layout_of_the_colour_planes():
    # Every block of this file is the same, so it holds for any layout.
    flat = encoded(Image.new("RGB", (48, 8), (128, 128, 128)), keep_rgb=True)
    assert np.unique(decode(patched(flat, b"\xff\xc0", 11, b"\x31"), size=2)) == [128]


@pytest.mark.parametrize(
    "data",
    [patched(JPEG, b"\xff\xc0", 5, struct.pack(">HH", 16385, 16384)), png(16384, 16385, 8, 2, [b""])],
    ids=range(2),
)
def test_too_many_pixels_are_refused_from_the_header(data):
    with pytest.raises(ValueError, match="16384 x 16385 pixels, above the limit of 268,435,456"):
        decode(data, size=8)


def test_pillows_own_limit_does_not_apply_to_png_and_jpeg(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert {decode(KINDS[kind]).shape for kind in ("png", "jpeg metadata")} == {(60, 84, 3)}


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: decode(b""), ValueError, "is empty"),
        (lambda: decode(b"<html>"), ValueError, "not an image that Pillow can open: it begins with b'<html>'"),
        (lambda: decode(encoded(photo(), "EPS")), ValueError, "not an image that Pillow can open"),
        (lambda: decode("cat.jpg"), TypeError, "must be bytes, not a str"),
        (lambda: decode(patched(JPEG, b"\xff\xc0", 4, b"\x0c")), ValueError, "12 bits"),
        (lambda: decode(JPEG, size=0), ValueError, "at least 1"),
        (lambda: decode(JPEG, size=(8, 8, 3)), ValueError, "height, width"),
        (lambda: decode(JPEG, size=2.5), TypeError, "integer"),
        (lambda: decode(JPEG, size=10**5), ValueError, "limit"),
        (lambda: decode(JPEG, crop="center"), TypeError, "CenterCrop"),
        (lambda: decode(JPEG, flip=0.5), TypeError, "True or False"),
        (lambda: decode(JPEG, interpolation="area"), ValueError, "bicubic"),
        (lambda: CenterCrop(224), ValueError, "at most 1"),
        (lambda: RandomResizedCrop(224), ValueError, "scale"),
        (lambda: RandomResizedCrop(ratio=(2, 1)), ValueError, "ratio"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()
