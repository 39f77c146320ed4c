"""PNG files, ICC profiles and HDR signals, written and read from their specifications and without Pillow."""

import struct
import zlib

import numpy as np

_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]


def png_file(samples, depth, colour_type, size=None, **chunks):
    """`samples` is [height, width, channels]. `size` is what the header claims, if not the truth."""
    bits = np.asarray(samples)[..., None] >> np.arange(depth)[::-1] & 1
    rows = np.packbits(bits.reshape(len(bits), -1), axis=1)
    header = struct.pack(">IIBBBBB", *(size or bits.shape[1::-1]), depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes()), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind.encode() + body + struct.pack(">I", zlib.crc32(kind.encode() + body))
        for kind, body in parts.items()
    )


def shown_png(data, background=(255, 255, 255)):
    """[height, width, 3] on the scale 0..255, not rounded."""
    chunks, at = {}, 8
    while at < len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        chunks[kind] = chunks.get(kind, b"") + data[at + 8 : at + 8 + length]
        at += length + 12
    width, height, depth, colour_type, _, _, interlaced = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    samples, stream = np.zeros((height, width, _CHANNELS[colour_type]), int), iter(zlib.decompress(chunks[b"IDAT"]))
    for left, top, across, down in _ADAM7 if interlaced else [(0, 0, 1, 1)]:
        _unfilter(stream, samples[top::down, left::across], depth)
    if colour_type == 3:
        opacity = np.array(list(chunks.get(b"tRNS", b"").ljust(256, b"\xff")))
        colours, alpha = np.reshape(list(chunks[b"PLTE"]), (-1, 3))[samples[..., 0]], opacity[samples] / 255
    else:
        values = samples / (2**depth - 1)
        colours, alpha = (values[..., :-1] * 255, values[..., -1:]) if colour_type & 4 else (values * 255, 1)
        if b"tRNS" in chunks:
            alpha = (samples != np.frombuffer(chunks[b"tRNS"], ">u2")).any(-1, keepdims=True)
    return colours * alpha + np.array(background) * (1.0 - alpha)


def _unfilter(stream, target, depth):
    step, length = max(1, target.shape[2] * depth // 8), -(-target[0].size * depth // 8)
    above = [0] * (step + length)
    for row in target:
        method, line = next(stream), [0] * step
        for at in range(length):
            a, b, c = line[at], above[at + step], above[at]
            paeth = min((a, b, c), key=lambda near, guess=a + b - c: abs(guess - near))
            line.append((next(stream) + (0, a, b, (a + b) // 2, paeth)[method]) % 256)
        bits = np.unpackbits(np.array(line[step:], np.uint8))[: row.size * depth]
        row[:], above = bits.reshape(*row.shape, depth) @ 2 ** np.arange(depth)[::-1], line


def linear_profile(space):
    """An ICC profile for "RGB " or "GRAY" values that are proportional to light, with sRGB's primaries."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    line, white = b"curv" + bytes(8), xyz(0.9642, 1, 0.8249)
    primaries = {
        b"rXYZ": xyz(0.43607, 0.22249, 0.01392),
        b"gXYZ": xyz(0.38515, 0.71687, 0.09708),
        b"bXYZ": xyz(0.14307, 0.06061, 0.71410),
    }
    tags = {b"kTRC": line} if space == "GRAY" else primaries | dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], line)
    tags[b"wtpt"] = white
    table, at = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, body in tags.items():
        table += name + struct.pack(">II", at, len(body))
        at += len(body)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x12s48x", at, 0x02100000, b"mntr", space.encode(), b"XYZ ", b"acsp", white[8:]
    )
    return header + table + b"".join(tags.values())


# From linear sRGB, by code point: the matrix of ITU-R BT.2087, and Display P3's of SMPTE RP 177's method.
_GAMUTS = {
    1: np.eye(3),
    9: np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]),
    12: np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]),
}
SWATCHES = np.array(
    [(200, 90, 40), (0, 255, 0), (0, 255, 255), (255, 0, 0), (30, 60, 160), (20,) * 3, (128,) * 3, (255,) * 3]
)


def signal_of(srgb, primaries, transfer, gain=1):
    """Those colours from 0 to 1 by ITU-R BT.2100 and H.273, with HDR's white at BT.2408's 203 nits."""
    value = np.asarray(srgb) / 255
    light = gain * np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4) @ _GAMUTS[primaries].T
    if transfer == 16:
        power = (light * 0.0203) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == 18:
        scene = light * 0.203 * (light * 0.203 @ [0.2627, 0.6780, 0.0593])[..., None] ** (-0.2 / 1.2)
        logarithm = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithm)
    if transfer == 13:
        return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return light ** {5: 1 / 2.8, 8: 1}[transfer]
