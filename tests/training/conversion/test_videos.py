"""Videos give the pictures that a player shows, or a refusal that names the cause."""

import json
import struct
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
from imageio_ffmpeg import get_ffmpeg_exe
from PIL import Image

from tests.support.pictures import SWATCHES, signal_of

GREY = np.full((1, 32, 32, 3), 128, np.uint8)
NOISE = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)
LOSSLESS_HEVC = "-c:v libx265 -x265-params lossless=1:log-level=none:pools=none"
SINCE_AV_18 = pytest.mark.skipif(av.__version__ < "18", reason="PyAV does not tell the order of the fields")


def film(name, frames, flags, layout="rgb24"):
    """Has the ffmpeg program encode ten frames a second, and returns the file's bytes."""
    height, width = frames.shape[2:] if layout.startswith("yuv") else frames.shape[1:3]
    command = f"-v error -f rawvideo -pix_fmt {layout} -s {width}x{height} -r 10 -i - {flags} {name}"
    subprocess.run([get_ffmpeg_exe(), *command.split()], input=frames.tobytes(), check=True)
    return Path(name).read_bytes()


def taken(tool, flags):
    result = tool(f"--dest out --source {flags}")
    assert result.returncode == 0, result.stderr
    return np.array([Image.open(path) for path in sorted(Path("out").rglob("*.png"))], int)


def chart(name, primaries, transfer, codec):
    """Bars of the swatches in 10 bits, with BT.2020's matrix and the narrow range."""
    red, green, blue = signal_of(np.tile(SWATCHES.repeat(8, 0), (64, 1, 1)), primaries, transfer).transpose(2, 0, 1)
    luma = 0.2627 * red + 0.6780 * green + 0.0593 * blue
    planes = [64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746]
    tags = f"-vf setparams=color_primaries={primaries}:color_trc={transfer}:colorspace=9:range=tv"
    return film(name, np.round([planes]).astype("<u2"), f"{tags} {codec}", "yuv444p10le")


@pytest.mark.parametrize(
    ("name", "primaries", "transfer", "codec"),
    [
        ("hlg.mov", 9, 18, LOSSLESS_HEVC),
        ("pq.mkv", 9, 16, "-c:v ffv1"),
        ("p3.mkv", 12, 13, "-c:v ffv1"),
        ("pq.avif", 9, 16, "-c:v libaom-av1 -aom-params lossless=1 -cpu-used 8"),
    ],
)
def test_declared_colours_come_out_as_srgb(tool, name, primaries, transfer, codec):
    chart(name, primaries, transfer, codec)
    errors = np.abs(taken(tool, name)[0, 32, 4::8] - SWATCHES).max(1)
    assert errors.max() <= 20 and errors[SWATCHES.max(1) < 255].max() <= 2


def test_a_heic_in_hdr_is_read_with_all_its_bits(tool):
    def box(kind, *parts):
        return struct.pack(">I", 8 + sum(map(len, parts))) + kind + b"".join(parts)

    def header(offset):
        properties = box(b"hvcC", setup), box(b"ispe", struct.pack(">3I", 0, 64, 64)), box(b"colr", b"nclx", points)
        return box(b"ftyp", b"heix\0\0\0\0mif1heix") + box(
            b"meta",
            bytes(4),
            box(b"hdlr", bytes(8), b"pict", bytes(13)),
            box(b"pitm", struct.pack(">IH", 0, 1)),
            box(b"iloc", struct.pack(">I5H2I", 0, 0x4400, 1, 1, 0, 1, offset, len(picture))),
            box(b"iinf", struct.pack(">IH", 0, 1), box(b"infe", struct.pack(">IHH", 2 << 24, 1, 0), b"hvc1\0")),
            box(b"iprp", box(b"ipco", *properties), box(b"ipma", struct.pack(">IIH4B", 0, 1, 1, 3, 0x81, 2, 3))),
        )

    chart("pq.mp4", 9, 16, LOSSLESS_HEVC)
    with av.open("pq.mp4") as video:
        setup, picture = video.streams.video[0].codec_context.extradata, bytes(next(video.demux()))
    points = struct.pack(">3HB", 9, 16, 9, 0)
    Path("pq.heic").write_bytes(header(len(header(0)) + 8) + box(b"mdat", picture))
    assert np.abs(taken(tool, "pq.heic")[0, 32, 4::8] - SWATCHES).max() <= 20


def test_colours_that_cannot_be_converted_are_named(tool):
    film("a.mkv", np.full((1, 3, 32, 32), 128, np.uint8), "-vf setparams=colorspace=ictcp -c:v ffv1", "yuv444p")
    result = tool("--source a.mkv")
    assert result.returncode == 2 and "stored as ICtCp" in result.stderr


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("swapped", [False, True])
def test_a_display_matrix_turns_and_mirrors(tool, swapped, signs):
    stored = NOISE[0, :8, :16]
    data = film("a.mov", stored[None], "-c:v png")
    a, b, c, d = (0, *signs, 0) if swapped else (signs[0], 0, 0, signs[1])
    at = data.index(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    Path("a.mov").write_bytes(data[:at] + matrix + data[at + 36 :])
    y, x = np.indices((8, 16))
    across, down = a * x + c * y, b * x + d * y  # by ISO/IEC 14496-12
    assert np.array_equal(taken(tool, "a.mov")[0][down - down.min(), across - across.min()], stored)


@pytest.mark.parametrize(
    ("name", "first", "flags"),
    [
        ("a.mts", 0, "setfield=tff -c:v libx264 -flags +ildct -qp 4"),
        ("a.mkv", 1, "setfield=bff -c:v ffv1"),
        pytest.param("a.mkv", 1, "setfield=bff -c:v ffvhuff", marks=SINCE_AV_18),
    ],
)
def test_an_interlaced_frame_shows_its_first_field_without_combing(tool, name, first, flags):
    moments = np.zeros((8, 128, 64, 3), np.uint8)
    for number, moment in enumerate(moments):
        moment[:, 8 * number : 8 * number + 8] = 255
    woven = moments[1::2].copy()
    woven[:, first::2] = moments[::2, first::2]
    film(name, woven, f"-pix_fmt yuv420p -vf {flags}")
    assert np.abs(taken(tool, f"{name} --fps 10") - moments[::2]).mean((1, 2, 3)).max() < 2  # Combing makes it 32.


def test_stripes_in_a_progressive_video_stay(tool):
    stripes = np.zeros((3, 32, 32, 3), np.uint8)
    stripes[::2, ::2] = stripes[1, 1::2] = 255
    film("a.mkv", stripes, "-c:v ffv1")
    assert np.array_equal(taken(tool, "a.mkv --fps 10"), stripes)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mov", "prores_ks -pix_fmt yuva444p10le"),
        ("a.avi", "png"),
        ("a.webm", "libvpx-vp9 -pix_fmt yuva420p"),
        ("a.webm", "libvpx -pix_fmt yuva420p -auto-alt-ref 0"),
    ],
)
@pytest.mark.parametrize("flags", ["--alpha", "--background 0,0,255"])
def test_transparency_is_treated_as_an_images(tool, name, codec, flags):
    frames = np.full((3, 32, 48, 4), (200, 90, 40, 0), np.uint8)
    frames[..., 3] = np.repeat([0, 102, 255], 16)
    film(name, frames, f"-c:v {codec}", "rgba")
    expected = frames[0, 0, 8::16] if flags == "--alpha" else [(0, 0, 255), (80, 36, 169), (200, 90, 40)]
    images = taken(tool, f"{name} --fps 10 {flags}")
    assert len(images) == 3 and np.abs(images[:, 16, 8::16] - expected).max() <= 4


def test_a_screen_recorders_unused_fourth_byte_is_no_transparency(tool):
    film("a.avi", np.full((1, 32, 32, 4), (40, 90, 200, 0), np.uint8), "-c:v rawvideo", "bgra")
    assert (taken(tool, "a.avi") == (200, 90, 40)).all()


@pytest.mark.parametrize(("name", "tag"), [("a.avi", "-metadata title"), ("a.mov", "-metadata:s:v handler_name")])
def test_a_tag_in_a_code_page_does_no_harm(tool, name, tag):
    data = film(name, GREY, f"-c:v png {tag}=xxxxx")
    assert b"xxxxx" in data
    Path(name).write_bytes(data.replace(b"xxxxx", "Видео".encode("cp1251")))
    assert np.array_equal(taken(tool, name), GREY)


CONTAINERS = {"a.mkv": "", "a.avi": "", "a.mts": "", "a.mp4": "-movflags faststart", "b.mp4": "-movflags empty_moov"}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_video_that_is_cut_short_is_refused_unless_the_rest_may_be_left_out(tool, name):
    data = film(name, NOISE, f"-c:v libx264 -qp 10 -pix_fmt yuv420p {CONTAINERS[name]}")
    Path(name).write_bytes(data[: len(data) // 2 | 1])
    result = tool(f"--source {name} --fps 10")
    assert result.returncode == 2 and f"{name} cannot be read (it is cut short" in result.stderr
    assert 8 <= len(taken(tool, f"{name} --fps 10 --skip-bad")) <= 15


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_whole_video_whose_sound_goes_on_is_not_taken_for_cut(tool, name):
    film(name, NOISE, f"-f lavfi -i sine=d=5 -c:v mpeg2video -bf 2 {CONTAINERS[name]}")
    assert len(taken(tool, f"{name} --fps 1000")) == 30


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_a_video_whose_header_was_never_finished_is_not_taken_for_cut(tool, name):
    film(name, NOISE, "-c:v mpeg4 -seekable 0")
    assert len(taken(tool, f"{name} --fps 1000")) == 30


def test_joined_recordings_give_the_frames_of_both(tool):
    Path("both.mts").write_bytes(2 * film("a.mts", NOISE, "-c:v libx264 -pix_fmt yuv420p"))
    assert len(taken(tool, "both.mts --fps 1")) == 6


def test_damaged_frames_are_refused_or_left_out_up_to_the_next_key_frame(tool):
    data = bytearray(film("a.avi", NOISE, "-c:v mpeg4 -q:v 2 -g 10 -sc_threshold 1000000000"))
    with av.open("a.avi") as video:
        packet = list(video.demux())[13]
    data[packet.pos + 100 : packet.pos + packet.size] = bytes(packet.size - 100)
    Path("a.avi").write_bytes(data)
    result = tool("--source a.avi --fps 10")
    assert result.returncode == 2 and "a.avi#t=1.300 cannot be read (the video is damaged there)" in result.stderr
    taken(tool, "a.avi --fps 10 --skip-bad")
    names = [name for _, name in json.loads(Path("out/dataset.json").read_text())["sources"]]
    assert names == [f"a.avi#t={number / 10:.3f}" for number in (*range(13), *range(20, 30))]
