"""Encode looping MP4, GIF and WebP videos one frame at a time, in constant memory."""

import errno
import io
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import GifImagePlugin

from ksd_tf.files import atomic_write
from ksd_tf.image_grid import convert_channels, to_pil_image

H264_OPTIONS = {"crf": "18", "preset": "veryfast"}
SMPTE_170M = 6  # FFmpeg's AVCOL_SPC_SMPTE170M: the BT.601 matrix, which its converter applies
WEBP_OPTIONS = {"quality": 90, "method": 2}
WEBP_ANIMATION_FLAG, WEBP_ALPHA_FLAG, WEBP_NO_BLEND_FLAG = 0x02, 0x10, 0x02
RIFF_HEADER_BYTES, VP8X_CHUNK_BYTES = 12, 18


def write_video(path: Path, frames: Iterable[np.ndarray], fps: int) -> None:
    """Write `frames` atomically, in the format that the suffix of `path` names.

    Args:
        path: A path with a suffix in `VIDEO_FORMATS`.
        frames: One or more uint8 (H, W, C) arrays. MP4 and GIF composite alpha over white.
        fps: Frames per second.
    """
    with atomic_write(path) as file:
        VIDEO_FORMATS[path.suffix.lower()].encode(file, iter(frames), fps)


def _encode_mp4(file: BinaryIO, frames: Iterator[np.ndarray], fps: int) -> None:
    import av

    first = next(frames)
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", fps, options=H264_OPTIONS)
        stream.cctx.height, stream.cctx.width = first.shape[:2]
        stream.cctx.pix_fmt = "yuv420p"  # the only one that every player decodes
        stream.cctx.colorspace = SMPTE_170M
        for frame in chain([first], frames):
            rgb = np.ascontiguousarray(convert_channels(frame, 3))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        container.mux(stream.encode())


def _encode_gif(file: BinaryIO, frames: Iterator[np.ndarray], fps: int) -> None:
    # `Image.save` would keep every frame. These two functions encode one at a time.
    for index, frame in enumerate(frames):
        image = to_pil_image(convert_channels(frame, 3)).quantize()
        if not index:
            file.writelines(GifImagePlugin.getheader(image.copy(), info={"loop": 0})[0])
        duration = 10 * _get_frame_duration(index, fps, ticks_per_second=100)
        chunks = GifImagePlugin.getdata(image, duration=duration, include_color_table=True)
        file.writelines(chunks)
        chunks.clear()  # Pillow keeps this list in a class, until a full garbage collection
    file.write(b";")


def _encode_webp(file: BinaryIO, frames: Iterator[np.ndarray], fps: int) -> None:
    # libwebp's animation encoder keeps every frame, so put still images in its RIFF container.
    file.seek(RIFF_HEADER_BYTES)
    for index, frame in enumerate(frames):
        height, width, channels = frame.shape
        size = _pack_uint24(width - 1, height - 1)
        if not index:
            flags = WEBP_ANIMATION_FLAG | (WEBP_ALPHA_FLAG if channels == 4 else 0)
            _write_chunk(file, b"VP8X", struct.pack("<I", flags) + size)
            _write_chunk(file, b"ANIM", bytes(6))  # a transparent background, and no loop limit
        to_pil_image(frame).save(content := io.BytesIO(), "WEBP", **WEBP_OPTIONS)
        bitstream = content.getvalue()[RIFF_HEADER_BYTES:]
        bitstream = bitstream[VP8X_CHUNK_BYTES:] if bitstream.startswith(b"VP8X") else bitstream
        duration = _pack_uint24(_get_frame_duration(index, fps, ticks_per_second=1000))
        header = _pack_uint24(0, 0) + size + duration + bytes([WEBP_NO_BLEND_FLAG])
        _write_chunk(file, b"ANMF", header + bitstream)
    riff_size = file.tell() - 8
    if riff_size >= 2**32:
        raise OSError(errno.EFBIG, "A WebP file holds at most 4 GB; use .mp4")
    file.seek(0)
    file.write(b"RIFF" + struct.pack("<I", riff_size) + b"WEBP")


def _write_chunk(file: BinaryIO, tag: bytes, payload: bytes) -> None:
    file.write(tag + struct.pack("<I", len(payload)) + payload)


def _pack_uint24(*values: int) -> bytes:
    return b"".join(value.to_bytes(3, "little") for value in values)


def _get_frame_duration(index: int, fps: int, ticks_per_second: int) -> int:
    """Return whole ticks, rounded so that the error does not accumulate over frames."""
    return round((index + 1) * ticks_per_second / fps) - round(index * ticks_per_second / fps)


class VideoFormat(NamedTuple):
    """A format's encoder, its default and largest frame rates, and its smallest default size."""

    encode: Callable[[BinaryIO, Iterator[np.ndarray], int], None]
    default_fps: int
    max_fps: int
    min_default_size: int = 1


VIDEO_FORMATS = {
    ".mp4": VideoFormat(_encode_mp4, 30, 120, 256),  # chroma subsampling blurs small frames
    ".gif": VideoFormat(_encode_gif, 20, 50),  # browsers slow down frames under 20 ms
    ".webp": VideoFormat(_encode_webp, 20, 90),  # and these at or under 10 ms
}
