"""Time, memory and bytes read for long videos, and the accuracy of cuts.

    python benchmarks/video.py DIRECTORY_OF_SHORT_CLIPS

The short clips are joined at 1280x720 and 30 frames a second, and that video is repeated by remuxing. No model runs.
"""

import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import av

from cutline.media.clips.scenes import detect_scenes, select_main_scene
from cutline.media.clips.video import VideoReader

FRAME_RATE = 30


class CountingFile(io.FileIO):
    byte_count = 0

    def read(self, size=-1):
        self.byte_count += len(content := super().read(size))
        return content


def join_clips(paths, output_path):
    """Return the start time of each clip, and the total duration."""
    start_times, index = [], 0
    with av.open(output_path, "w") as output:
        options = {"preset": "superfast", "crf": "30"}
        stream = output.add_stream("libx264", FRAME_RATE, options, width=1280, height=720, gop_size=2 * FRAME_RATE)
        for path in paths:
            start_times.append(index / FRAME_RATE)
            with av.open(path) as clip:
                repeat_count = round(FRAME_RATE / clip.streams.video[0].average_rate)
                for frame in clip.decode(video=0):
                    frame = frame.reformat(1280, 720)
                    for _ in range(repeat_count):
                        frame.pts, frame.time_base, frame.pict_type = index, Fraction(1, FRAME_RATE), 0
                        output.mux(stream.encode(frame))
                        index += 1
        output.mux(stream.encode())
    return start_times, index / FRAME_RATE


def repeat_video(path, duration, count, output_path):
    with av.open(output_path, "w") as output:
        for repetition in range(count):
            with av.open(path) as clip:
                stream = output.streams[0] if repetition else output.add_stream_from_template(clip.streams[0])
                for packet in (packet for packet in clip.demux() if packet.size):
                    offset = round(repetition * duration / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                    output.mux(packet)


def measure_task(task, path):
    """Do what a worker does for the main frame, or for all scenes without decoding their key frames."""
    with CountingFile(path) as file:
        reader, start_time = VideoReader(file), time.process_time()
        if task == "main frame":
            scenes = detect_scenes(*reader.sample_frames(0, 24, spread=True))
            reader.read_frame(select_main_scene(scenes).key_time)
        else:
            scenes = detect_scenes(*reader.sample_frames(0, 10**6))
        # On Linux the peak includes the parent's memory at the fork, so it is an upper bound.
        seconds, memory = time.process_time() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps([seconds, memory, file.byte_count / 1e6, [scene.start for scene in scenes]]))


def main(directory):
    with tempfile.TemporaryDirectory() as name:
        joined_path, path = Path(name, "joined.mp4"), Path(name, "long.mp4")
        start_times, duration = join_clips(sorted(Path(directory).glob("*.mp4")), joined_path)
        for minutes in (6, 60):
            repeat_video(joined_path, duration, count := round(60 * minutes / duration), path)
            cuts = [start + duration * repetition for repetition in range(count) for start in start_times]
            for task in ("main frame", "scenes"):
                output = subprocess.check_output([sys.executable, __file__, task, path])
                seconds, memory, megabytes, starts = json.loads(output)
                found_count = sum(any(abs(start - cut) < 0.1 for start in starts) for cut in cuts)
                print(
                    f"{minutes} minutes, {path.stat().st_size / 1e6:.0f} MB, {task}: {seconds:.1f} CPU s, "
                    f"at most {memory:.0f} MiB, {megabytes:.0f} MB read",
                    f"; {len(starts)} scenes start at {found_count} of {len(cuts)} joins" * (task == "scenes"),
                )


if __name__ == "__main__":
    measure_task(*sys.argv[1:]) if len(sys.argv) > 2 else main(sys.argv[1])
