"""Reads the frames of a video with PyAV. A large file is read only at the codec's intra frames."""

import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile, islice, product
from typing import BinaryIO

import av
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image, ImageFilter

from cutline.media.clips.scenes import MIN_SAMPLE_INTERVAL_SECONDS, THUMBNAIL_SIDE, FrameSample
from cutline.media.decoding.formats import MAX_PIXELS, FormatError
from cutline.storage.cache import compute_cache_key, get_cache_directory, get_or_compute

# FFmpeg detects the format from the content, and some formats, such as HLS and concat, name other files or URLs.
# It gets an open stream, only self-contained formats, and no protocol with which to open anything else.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,asf",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}
_MIN_INTRA_INTERVAL_SECONDS = 0.45  # In some codecs, such as ProRes, every frame is an intra frame.
_MAX_INTRA_INTERVAL_SECONDS = 3.0
# Every frame is decoded up to this many pixels in all, or up to the second limit if the intra frames are sparse.
_MAX_FULL_DECODE_PIXELS, _MAX_SPARSE_FULL_DECODE_PIXELS = 5e8, 2e9
_MIN_FRAME_PIXELS = 320 * 240  # Accounts for the fixed cost of a frame.
_MAX_ERROR_FRACTION = 0.1
_TIME_TOLERANCE_SECONDS = 0.001
_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_TONE_TABLE_SIZE = 18  # Levels per channel, 15 apart.


class VideoReader:
    """A `ClipReader`. Times are in seconds from the start of playback."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def sample_frames(self, start: float, max_count: int, spread: bool = False) -> tuple[list[FrameSample], float]:
        duration = self._read_duration()
        is_fully_decoded = self._should_decode_all(duration)
        with self._open() as video:
            if is_fully_decoded:
                frames = video.decode_packets(video.read_packets())
            else:
                interval = max(_MIN_INTRA_INTERVAL_SECONDS, spread * duration / max_count)
                frames = video.decode_packets(video.read_intra_packets(start, interval), is_isolated=True)
            samples = list(islice(video.create_samples(frames, start), None if is_fully_decoded else max_count))
            if video.error_count > max(1, _MAX_ERROR_FRACTION * video.packet_count) or not (samples or start):
                raise FormatError("a damaged video: its frames cannot be decoded")
        return samples, duration

    def read_frame(self, timestamp: float) -> Image.Image:
        for margin in (0, 2, 30, math.inf):  # Without an index, as in MPEG-TS, a seek may pass the intra frame.
            with self._open() as video:
                if timestamp > margin:
                    video.seek(timestamp - margin)
                frames = video.decode_packets(video.read_packets())
                first = next(frames, None)
                if first and (video.get_time(first) <= timestamp + _TIME_TOLERANCE_SECONDS or timestamp <= margin):
                    for frame in chain([first], frames):
                        if video.get_time(frame) >= timestamp - _TIME_TOLERANCE_SECONDS:
                            return video.convert_frame(frame)
                    break
        raise FormatError(f"a damaged video: it has no frame at {timestamp:.1f} seconds")

    def _read_duration(self) -> float:
        """Return the time at which the frames end. A browser's recording states no duration."""
        with self._open() as video:
            container = video.container
            is_stated = container.duration and container.duration_estimation_method != "bitrate"
            stated_duration = (container.duration or 0) / av.time_base if is_stated else 0
            if stated_duration:
                video.seek(stated_duration - 1)
            end = video_end = 0.0
            with suppress(av.InvalidDataError):
                for packet in container.demux():  # The sound may last longer than the frames.
                    if (ticks := packet.dts if packet.pts is None else packet.pts) is not None:
                        packet_end = float((ticks + (packet.duration or 0)) * packet.time_base) - video.start_time
                        end = max(end, packet_end)
                        video_end = max(video_end, packet_end * (packet.stream_index == video.stream.index))
        # Matroska states the end time, which includes a start time other than zero.
        if stated_duration - end - max(0, video.start_time) > max(0.5, 0.01 * stated_duration):
            raise FormatError(f"a truncated video: its data ends before its duration of {stated_duration:.1f} seconds")
        return min(video_end or end, stated_duration or math.inf)

    def _should_decode_all(self, duration: float) -> bool:
        with self._open() as video:
            stream = video.stream
            frame_count = stream.frames or duration * float(stream.guessed_rate or 30)
            pixel_count = frame_count * max(_MIN_FRAME_PIXELS, stream.cctx.width * stream.cctx.height)
            if not _MAX_FULL_DECODE_PIXELS < pixel_count <= _MAX_SPARSE_FULL_DECODE_PIXELS:
                return pixel_count <= _MAX_FULL_DECODE_PIXELS
            intra_count = sum(1 for _ in video.read_intra_packets(0, _MIN_INTRA_INTERVAL_SECONDS))
            return intra_count * _MAX_INTRA_INTERVAL_SECONDS < duration

    @contextmanager
    def _open(self) -> Iterator[_OpenVideo]:
        """Each pass opens the file again, because seeking to the first frame is unreliable in some formats."""
        self._file.seek(0)
        try:
            container = av.open(self._file, "r", options=_OPTIONS)
        except (av.FFmpegError, OSError) as error:
            raise FormatError("not a video in a supported format, or it is damaged") from error
        with container:
            yield _OpenVideo(container)


class _OpenVideo:
    def __init__(self, container: InputContainer) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.disposition & av.stream.Disposition.attached_pic:
            raise FormatError("has no video stream")
        self.container, self.stream = container, stream
        self.start_time = (container.start_time or 0) / av.time_base
        self.packet_count = self.error_count = 0
        stream.cctx.thread_count = 1  # Worker processes decode several clips at once.

    def get_time(self, item: av.VideoFrame | av.Packet[av.VideoStream]) -> float:
        ticks = item.best_effort_timestamp if isinstance(item, av.VideoFrame) else item.pts
        ticks = item.dts if ticks is None else ticks
        return max(0.0, float((ticks or 0) * self.stream.time_base) - self.start_time)

    def seek(self, timestamp: float, backward: bool = True) -> None:
        """If there is no intra frame in that direction, the position stays."""
        with suppress(av.FFmpegError):
            ticks = round((timestamp + self.start_time) / float(self.stream.time_base))
            self.container.seek(ticks, backward=backward, stream=self.stream)

    def read_packets(self) -> Iterator[av.Packet[av.VideoStream]]:
        """Yield the packets from the next intra frame on. The last one is empty, and drains the decoder."""
        return dropwhile(lambda packet: not packet.is_keyframe, self.container.demux(self.stream))

    def read_intra_packets(self, start: float, interval: float) -> Iterator[av.Packet[av.VideoStream]]:
        """Yield intra frames at an average spacing of at least `interval`, and seek past the data between them.

        Two may be closer, because an encoder puts one at a cut even directly after a regular one.
        """
        due_time = start
        delay = 1.0  # Some formats seek by decoding time, which precedes presentation time.
        while True:
            if start > delay:
                self.seek(start - delay, backward=False)
            for packet in self.read_packets():
                if packet.is_keyframe and self.get_time(packet) >= start:
                    break
            else:
                return
            yield packet
            time = self.get_time(packet)
            due_time = max(due_time, time - 1) + interval
            start = max(due_time, time + MIN_SAMPLE_INTERVAL_SECONDS)
            if packet.pts is not None and packet.dts is not None:
                delay = float((packet.pts - packet.dts) * self.stream.time_base)

    def decode_packets(
        self, packets: Iterable[av.Packet[av.VideoStream]], is_isolated: bool = False
    ) -> Iterator[av.VideoFrame]:
        """Skip and count invalid packets. With `is_isolated`, each is decoded without the others."""
        decoder = self.stream.cctx
        for packet in packets:
            self.packet_count += 1
            try:
                yield from decoder.decode(packet) + (decoder.decode(None) if is_isolated else [])
            except av.FFmpegError:
                self.error_count += 1
            if is_isolated:
                decoder.flush_buffers()

    def create_samples(self, frames: Iterable[av.VideoFrame], start: float) -> Iterator[FrameSample]:
        reformatter, next_time = VideoReformatter(), start
        for frame in frames:
            if (time := self.get_time(frame)) >= next_time:
                next_time = time + MIN_SAMPLE_INTERVAL_SECONDS
                side = THUMBNAIL_SIDE
                thumbnail = reformatter.reformat(frame, side, side, "rgb24", interpolation="AREA", threads=1)
                yield FrameSample(time, thumbnail.to_ndarray().tobytes())

    def convert_frame(self, frame: av.VideoFrame) -> Image.Image:
        """Return the frame as a player shows it: in standard dynamic range, with square pixels, and upright."""
        aspect_ratio = min(4.0, max(0.25, float(self.stream.sample_aspect_ratio or 1)))
        image = frame.to_image(width=max(1, round(frame.width * aspect_ratio)))
        if frame.color_trc in _HDR_TRANSFERS:
            image = image.filter(_load_tone_mapping(frame.color_trc, frame.color_primaries))
        if matrix := frame.side_data.get("DISPLAYMATRIX"):
            # A pixel (x, y) is shown at (a x + c y, b x + d y). A front camera's matrix may also mirror.
            a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
            is_transposed = abs(b) > abs(a)
            for applies, method in (
                (is_transposed, Image.Transpose.TRANSPOSE),
                ((c if is_transposed else a) < 0, Image.Transpose.FLIP_LEFT_RIGHT),
                ((b if is_transposed else d) < 0, Image.Transpose.FLIP_TOP_BOTTOM),
            ):
                image = image.transpose(method) if applies else image
        return image


def _load_tone_mapping(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    """Return FFmpeg's conversion to standard range as a table. It is cached, because FFmpeg takes seconds to set up."""

    def compute_table() -> bytes:
        levels = range(0, 256, 255 // (_TONE_TABLE_SIZE - 1))
        colors = bytes(value for blue, green, red in product(levels, repeat=3) for value in (red, green, blue))
        frame = av.VideoFrame.from_image(Image.frombytes("RGB", (_TONE_TABLE_SIZE**2, _TONE_TABLE_SIZE), colors))
        frame.color_trc, frame.color_primaries = transfer, primaries
        return frame.to_image(dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709).tobytes()

    key = compute_cache_key(transfer, primaries, _TONE_TABLE_SIZE, av.__version__)
    table = get_or_compute(get_cache_directory("tone-mapping") / key, compute_table)
    return ImageFilter.Color3DLUT(_TONE_TABLE_SIZE, [value / 255 for value in table])
