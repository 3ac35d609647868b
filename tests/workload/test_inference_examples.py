"""The examples with real models: the card names the slow line, and following its advice makes the step faster.

The CPU does the arithmetic, so the GPU is scripted to be slower than it. The host then waits, as for a real one.
"""

import io
import json
import re
import timeit
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import gpucal_flow as gc
from tests.support.driver import H100
from tests.support.flows import Flow
from tests.support.scripted_gpu import anywhere

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
RESNET18_FLOPS = 3.6e9


class Example:
    def __init__(self, name, folder, environment):
        self.source = (Path(__file__).parents[2] / "examples" / name).read_text()
        self._flow = Flow(folder, "")
        self._flow.environment |= environment
        (folder / "flow.py").write_text(re.sub(r"\b(Embed|ScoreImages)Flow\b", "F", self.source))

    def run(self, name, step, result, *arguments):
        """Returns the profile of that step, and the value of the expression `result`."""
        print(self._flow.run("run", *arguments))
        stored, value = self._flow.ask(f"[gc.load(run[{step!r}].task.pathspec).to_dict(), {result}]")
        (self._flow.folder / f"{name}.json").write_text(json.dumps(stored))
        return gc.load(stored), value

    def line_of(self, text):
        (number,) = (number for number, line in enumerate(self.source.splitlines(), start=1) if text in line)
        return number


def warnings_of(profile):
    return {finding.id: finding for finding in reversed(profile.findings) if finding.status == "warn"}


def assert_faster(slow, fixed, times):
    comparison = gc.compare(slow, fixed)
    print(comparison)
    (throughput,) = (one for one in comparison.to_dict()["measures"] if one["key"] == "samples_per_s")
    assert (throughput["verdict"], throughput["after"] > times * throughput["before"]) == ("improved", True)
    assert "times as fast" in str(comparison)
    assert fixed.to_dict()["duration_s"] < slow.to_dict()["duration_s"]


def test_embedding(h100s, tmp_path):
    example = Example("embed_flow.py", tmp_path, anywhere.environment(h100s.gpus(1, H100), flops_per_s=1.5e10))
    options = ("embed", "run.data.vectors.tolist()", "--texts=200", "--batch=2", "--tokens=48")
    slow, slow_vectors = example.run("slow", *options)
    line, found = example.line_of("AutoModel.from_pretrained"), warnings_of(slow)
    assert (slow.to_dict()["idle_lines"][0]["file"], slow.to_dict()["idle_lines"][0]["line"]) == ("flow.py", line)
    assert f"flow.py:{line}" in slow.to_html()
    assert f"flow.py:{line} out of the loop" in found["model-reloaded"].action
    assert "max_length" in found["padding-waste"].action

    fixed, fixed_vectors = example.run("fixed", *options, "--fixed=true")
    assert warnings_of(fixed).keys().isdisjoint({"model-reloaded", "padding-waste"})
    np.testing.assert_allclose(fixed_vectors, slow_vectors, atol=1e-4)
    assert_faster(slow, fixed, 2)


def decoding_s():
    """What one of the example's photos takes on this machine, as busy as it is."""
    Image.effect_noise((4000, 3000), 12).convert("RGB").save(file := io.BytesIO(), "JPEG", quality=90)
    return timeit.timeit(lambda: ImageOps.fit(Image.open(file), (224, 224)), number=5) / 5


def test_image_scoring(h100s, tmp_path):
    """The GPU takes a little longer for a photo than decoding it does, so workers help even with few free cores."""
    flops_per_s = RESNET18_FLOPS / (1.5 * decoding_s())
    example = Example(
        "score_images_flow.py", tmp_path, anywhere.environment(h100s.gpus(1, H100), flops_per_s=flops_per_s)
    )
    options = ("score", "run.data.labels", "--photos=60", "--batch=2")
    slow, slow_labels = example.run("slow", *options)
    line, found = example.line_of("ImageOps.fit"), warnings_of(slow)
    first = next(finding.evidence for finding in slow.findings if finding.id == "idle-line")
    assert (first["file"], first["line"], f"flow.py:{line}" in slow.to_html()) == ("flow.py", line, True)
    advice = re.match(
        r"Set num_workers=(\d+) \(now 0\) on the DataLoader at flow.py:(\d+)", found["input-bound"].action
    )
    assert int(advice[2]) == example.line_of("= DataLoader(")

    fixed, fixed_labels = example.run("fixed", *options, f"--workers={advice[1]}")
    assert fixed_labels == slow_labels
    assert_faster(slow, fixed, 1.15)
