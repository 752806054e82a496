"""The predict command. A detector of red rectangles stands in where boxes must be exact."""

import json
import os
import shutil
import struct
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from detectors.data.demo import demo_folder
from detectors.data.images import Rendering
from detectors.inference import pipeline, video
from detectors.inference.output import Listing
from detectors.inference.sources import name_drawing
from detectors.models.detector import Detector
from detectors.support.files import locked
from tests.zoo.support import run, write

NAME = "=$red$ [b]船"
BOX = [8, 8, 24, 24]


class RedFinder(Detector):
    def detect(self, images):
        found = []
        for image in images:
            red = (image[0] - image[1] > 0.5).byte().numpy()
            stats = torch.tensor(cv2.connectedComponentsWithStats(red)[2][1:, :4]).float()
            boxes = torch.cat([stats[:, :2], stats[:, :2] + stats[:, 2:]], 1)
            ones = torch.ones(len(boxes))
            found.append({"boxes": boxes, "scores": ones * 0.9, "labels": ones.long()})
        return found


@pytest.fixture
def model(monkeypatch, tmp_path):
    model = RedFinder(2)
    model.class_names, model.image_size = ["other", NAME], 128
    monkeypatch.setattr(pipeline, "open_model", lambda *_: model)
    monkeypatch.chdir(tmp_path)
    return model


with_red_finder = pytest.mark.usefixtures("model")


def scene(width, height, *boxes):
    pixels = np.zeros((height, width, 3), np.uint8)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2, 0] = 255
    return pixels


def save(path, pixels=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(scene(128, 64, BOX) if pixels is None else pixels).save(path, **options)


def save_video(path, frames, milliseconds=None, codec="ffv1"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10)
        container.metadata["title"] = "Kai"
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = {"ffv1": "bgr0", "png": "rgb24"}.get(codec, "yuv420p")
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def frames_of(path):
    with av.open(shutil.copy(path, "copy.mp4")) as container:
        return list(container.decode(video=0))


def find(source="in", *flags, out="out"):
    return run("predict", "w", source, "--out", out, *flags)


def predictions(out="out"):
    return json.loads(Path(out, "predictions.json").read_text())


def listed(*keys):
    return [tuple(one[key] for key in keys) for one in predictions()]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@with_red_finder
def test_files_of_other_kinds_are_mentioned(capsys):
    save("in/a.png")
    for name in ("scene.NTF", "a.txt", ".hidden.db"):
        write(Path("in", name), "")
    assert find() is None
    assert "Passed over the files that end in .ntf." in capsys.readouterr().err


def test_the_heat_map_is_hot_on_a_ship_and_cold_on_the_sea(tmp_path):
    weights = Path(__file__).with_name("version-1.safetensors")
    source = demo_folder() / "images/val/synthetic-002.jpg"
    assert run("predict", weights, source, "--out", tmp_path, "--heatmap") is None
    x1, y1, x2, y2 = map(round, predictions(tmp_path)[0]["box"])
    warmth = np.asarray(Image.open(tmp_path / source.name)).astype(int).sum(2)
    added = warmth - 0.55 * np.asarray(Image.open(source)).astype(int).sum(2)
    assert added[(y1 + y2) // 2, (x1 + x2) // 2] > np.median(added) + 50


@with_red_finder
def test_predictions_are_in_original_upright_pixels_and_the_layout_is_kept(capsys):
    exif = Image.Exif()
    exif[0x0112] = 6
    save("in/sub/wide 船.PNG", scene(512, 200, (100, 40, 300, 120)))
    save("in/turned.png", scene(64, 32, (8, 4, 40, 16)), exif=exif)
    for _ in range(2):  # The second run must not take the first one's drawings as input.
        assert find(out="in/out") is None
        assert predictions("in/out") == [
            {"image": "sub/wide 船.PNG", "label": NAME, "score": 0.9, "box": [100, 40, 300, 120]},
            {"image": "turned.png", "label": NAME, "score": 0.9, "box": [16, 8, 28, 40]},
        ]
    drawing = np.asarray(Image.open("in/out/sub/wide 船.PNG"))
    assert drawing[80, 100, 2] > 200 > drawing[80, 110, 2]
    assert "2 detections in 2 pictures" in capsys.readouterr().err
    assert find("in/turned.png", "--min-score=0.95") is None
    assert predictions() == []


def test_the_checkpoints_bands_and_stretch_hold_until_a_flag_overrides_them(model, capsys):
    cv2.imwrite("a.png", scene(128, 64, BOX).astype("u2") * 4)  # OpenCV reads it as BGR.
    model.rendering = Rendering((0, 1000), (3, 2, 1))
    assert (find("a.png"), listed("box")) == (None, [(BOX,)])
    assert "1 picture: stretched to 8 bits" in capsys.readouterr().err
    for flag in ("--stretch=0:9000", "--bands=1,2,3"):
        assert (find("a.png", flag), listed("box")) == (None, [])


@with_red_finder
@pytest.mark.parametrize("earlier_run", [False, True])
@pytest.mark.parametrize("name", ["a.png", "predictions.json"])
def test_no_file_of_anothers_is_replaced(name, earlier_run):
    save("in/a.png")
    save("in/0.png")
    if earlier_run:
        assert find() is None
    write(Path("out", name), "[]")
    before = contents("out")
    assert f"would replace out/{name}" in find()
    assert contents("out") == before


@with_red_finder
def test_neither_an_input_nor_a_link_is_replaced():
    save("in/a.png")
    assert find() is None
    os.mkdir("links")
    os.symlink("../out/a.png", "links/a.png")
    before = contents(".")
    for source, out in [("in", "in"), ("out/a.png", "out"), ("in", "links")]:
        assert "would replace" in find(source, out=out)
    assert contents(".") == before


@with_red_finder
def test_a_second_run_keeps_what_it_does_not_redo_and_says_what_it_replaces(capsys):
    for name in "abc":
        save(f"in/{name}.png")
    assert find() is None
    save("in/a.png", scene(128, 64))
    write(Path("in/b.png"), "damaged since")
    os.rename("in/c.png", "in/d.png")
    assert "b.png: not an image" in find()
    assert listed("image") == [("b.png",), ("c.png",), ("d.png",)]
    said = capsys.readouterr().err
    assert "Kept 2 detections in 2 files" in said
    assert "Replaced an earlier run's 1 detection in 1 file" in said


@with_red_finder
def test_an_interrupted_run_can_be_repeated(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    save("in/a.png")
    save("in/b.png")
    with monkeypatch.context() as patch:
        patch.setattr(Listing, "add", interrupt)
        assert find() is not None
    assert (os.path.exists("out/a.png"), os.path.exists("out/predictions.json")) == (True, False)
    with open("out/.fracconv-written", "a") as ledger:
        ledger.write('\n["cut sh')
    for _ in range(2):
        assert (find(), listed("image")) == (None, [("a.png",), ("b.png",)])


@with_red_finder
def test_two_runs_cannot_share_a_folder():
    save("in/a.png")
    with locked(Path("out")):
        assert "another command" in find()


@with_red_finder
def test_a_file_that_cannot_be_read_or_written_costs_only_itself(capsys):
    good = ["a" * 251 + ".png", "z.png", os.fsdecode(b"\xff.png")]
    for name in [*good, "blocked.png"]:
        save(f"in/{name}")
    os.makedirs("out/blocked.png")
    os.mkfifo("in/pipe.jpg")
    write(Path("in/text.mp4"), "no video")
    save_video(f"in/{'v' * 251}.avi", [scene(128, 64, BOX)])  # Its name has no room for .mp4.
    assert "blocked.png" in find()
    assert listed("image") == [(name,) for name in good]
    said = capsys.readouterr().err
    assert (said.count("Skipped"), "3 detections in 3 pictures" in said) == (3, True)
    assert not list(Path("out").glob(".partial*"))


@with_red_finder
@pytest.mark.parametrize("name", [os.fsdecode(b"\xff\xe9.mkv"), "concat:a%d.mkv"])
def test_a_video_gives_boxes_by_frame_and_keeps_its_uneven_timing(name):
    boxes, times = [[16 * i, 16, 16 * i + 32, 48] for i in range(4)], [0, 33, 34, 1500]
    save_video("a.mkv", [scene(128, 64, box) for box in boxes], times)
    os.rename("a.mkv", name)
    assert find(name) is None
    assert listed("image", "frame", "box") == [(name, i, box) for i, box in enumerate(boxes)]
    frames = frames_of(f"out/{name}.mp4")
    assert [round(1000 * frame.time) for frame in frames] == times
    assert frames[0].to_ndarray(format="rgb24")[32, 16] == pytest.approx([255, 0, 0], abs=12)


@with_red_finder
@pytest.mark.parametrize("size", [(8192, 16), (127, 63)])
def test_a_video_keeps_its_size_colours_and_rate(size):
    save_video("a.avi", [scene(*size, (0, 0, 60, 16))] * 3)
    assert find("a.avi", "--min-score=1") is None
    colours = frames_of("out/a.avi.mp4")[2].to_ndarray(format="rgb24")[8, [30, 100]]
    np.testing.assert_allclose(colours, [[255, 0, 0], [0, 0, 0]], atol=8)
    assert [(frame.width, frame.height) for frame in frames_of("out/a.avi.mp4")] == [size] * 3
    with av.open("out/a.avi.mp4") as container:
        assert container.streams.video[0].average_rate == 10


@with_red_finder
@pytest.mark.parametrize("name", ["a.avi", "a.ts"])
def test_frames_stored_out_of_order_keep_their_pace(name):
    save_video(name, [scene(64, 64)] * 8, codec="libx264")
    assert find(name) is None
    assert [round(10 * frame.time) for frame in frames_of(f"out/{name}.mp4")] == [*range(8)]


@with_red_finder
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_a_phones_video_is_turned_upright(quarters, mirrored):
    stored = scene(128, 64, BOX)
    save_video(path := Path("a.mov"), [stored], codec="png")
    # By ISO 14496-12, the track's matrix takes (x, y) to (a x + c y, b x + d y), with y downwards.
    turn = np.linalg.matrix_power([[0, -1], [1, 0]], quarters) * [-1 if mirrored else 1, 1]
    (a, b), (c, d) = turn * 2**16
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, a, b, 0, c, d)
    path.write_bytes(content)
    upright = np.rot90(stored, quarters)[:, :: -1 if mirrored else 1]
    rows, columns = np.nonzero(upright[..., 0])
    assert find("a.mov") is None
    assert listed("box") == [([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1],)]


def test_a_video_with_a_title_in_another_encoding_is_read(tmp_path):
    save_video(path := tmp_path / "a.avi", [np.zeros((32, 48, 3), np.uint8)] * 3)
    content = path.read_bytes()
    assert content.count(b"Kai") == 1
    path.write_bytes(content.replace(b"Kai", "Kää".encode("latin-1")))
    with video.open_video(path) as reader:
        assert [frame.pixels.shape for frame in reader.frames()] == [(32, 48, 3)] * 3


@with_red_finder
def test_videos_whose_names_differ_by_a_suffix_get_two_outputs():
    save_video("in/a.avi", [scene(64, 64)])
    save_video("in/a.avi.mp4", [scene(64, 64)] * 2, codec="mpeg4")
    assert find() is None
    assert [len(frames_of(path)) for path in sorted(Path("out").glob("*.mp4"))] == [1, 2]


def test_no_two_names_share_a_drawing():
    endings = ["", ".mp4", ".MP4", ".avi", ".png"]
    names = {f"a{x}{y}{z}" for x in endings for y in endings for z in endings[1:]}
    assert len({name_drawing(name) for name in names}) == len(names)
    assert name_drawing("harbour.v2.mp4") == "harbour.v2.mp4"


@with_red_finder
@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_a_truncated_video_gives_what_it_holds_and_says_so(name, capsys):
    noise = np.random.default_rng(0).integers(100, size=(40, 32, 32, 3), dtype=np.uint8)
    save_video(name, list(noise))
    os.truncate(name, os.path.getsize(name) // 2)
    assert find(name) is None
    assert 15 < len(frames_of(f"out/{name}.mp4")) < 25
    assert f"{name}: it states" in capsys.readouterr().err


@with_red_finder
def test_a_video_that_fails_halfway_leaves_nothing(monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    save_video("in/a.avi", [scene(128, 64, BOX)] * 2)
    save("in/b.png")
    monkeypatch.setattr(video.VideoWriter, "finish", fail)
    assert "No space left" in find()
    assert (listed("image"), list(Path("out").glob("*.mp4"))) == ([("b.png",)], [])


@with_red_finder
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_no_file_can_point_ffmpeg_at_another(playlist):
    save_video("other.ts", [scene(64, 64)] * 5, codec="mpeg2video")
    assert find("other.ts") is None
    write(Path("a.mp4"), playlist)
    assert "not a video" in find("a.mp4")
