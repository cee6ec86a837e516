"""Laptops that can't be run here: the decisions made for them, and this machine told that it is one."""

import os
import stat
import sys
import tomllib
from importlib.metadata import metadata
from pathlib import Path

import openvino as ov
import pytest
from packaging.specifiers import SpecifierSet

from core import UserError, load_pair, machine, race
from core.backends.openvino import integer, openvino_core
from core.backends.openvino.openvino_core import runtime_properties
from core.models import selection
from core.models.spec import PairSpec
from core.models.store import jobs, resources
from core.models.store.source import Source
from core.progress import silent

ROOT = Path(__file__).parents[3]
on_x86 = pytest.mark.skipif(not PairSpec().on_x86, reason="these kernels are x86-64's")


@pytest.mark.parametrize(
    ("device", "choice", "architecture", "pinned", "why_stateful"),
    [
        ("cpu", "auto", "x86_64", True, None),
        ("CPU", "auto", "AMD64", True, None),
        ("CPU", "stateful", "AMD64", True, "kernels='stateful' asks for it"),
        ("CPU", "auto", "arm64", False, "this is arm64"),
        ("CPU", "integer", "arm64", False, "this is arm64"),
        ("CPU", "standard", "aarch64", False, None),
        ("GPU.1", "auto", "AMD64", False, "this is GPU.1"),
    ],
)
def test_the_path_follows_the_device_and_the_architecture(
    device, choice, architecture, pinned, why_stateful, monkeypatch
):
    monkeypatch.setattr("platform.machine", lambda: architecture)
    spec = PairSpec(device=device, kernels=choice)
    why = selection.why_stateful(spec)
    assert spec.on_x86 == pinned
    assert why.endswith(why_stateful) if why_stateful else why is None


def test_an_npu_is_refused_up_front():
    with pytest.raises(UserError, match=r"NPU runs only fixed shapes.*device='CPU' or GPU"):
        PairSpec(device="npu")


def test_a_mac_races_on_the_stateful_path_with_no_precision_hint(tiny, monkeypatch):
    compile_model, asked = ov.Core.compile_model, []

    def noting(core, graph, device, properties):
        asked.extend(properties)
        return compile_model(core, graph, device, properties)

    monkeypatch.setattr("platform.machine", lambda: "arm64")
    monkeypatch.setattr(ov.Core, "compile_model", noting)
    monkeypatch.setattr(integer, "pays", lambda _: True)
    record = race(load_pair(**tiny, threads=1), "one two", max_new_tokens=12, k=3)
    assert (record.setup.target.kernels, len(record.speculative.token_ids)) == ("stateful", 12)
    assert record.setup.path_reason.endswith("this is arm64")
    assert "refused" not in " ".join(record.setup.notes)
    assert "INFERENCE_NUM_THREADS" in asked
    assert "INFERENCE_PRECISION_HINT" not in asked


@pytest.mark.parametrize(("architecture", "needed"), [("x86_64", "5.0 GB"), ("arm64", "6.3 GB")])
def test_a_macs_budget_allows_for_unpacked_weights(architecture, needed, monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    source = Source(
        "a model", tmp_path, parameters=1_840_000_000, converted=True, weights_bytes=1_850_000_000, precision="int8"
    )
    monkeypatch.setattr(machine, "available_memory", lambda: 10**9)
    monkeypatch.setattr("platform.machine", lambda: architecture)
    with pytest.raises(UserError, match=f"about {needed} of memory"):
        resources.check_memory(PairSpec(), [resources.Plan(source, "int8")])


@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_full_precision_is_asked_of_every_device(device):
    properties = runtime_properties("fp32", 2, pin_precision=False, device=device)
    assert (properties["INFERENCE_PRECISION_HINT"], properties["KV_CACHE_PRECISION"]) == ("f32", "f32")
    assert runtime_properties("int8", 2, pin_precision=False, device="GPU") == {}


def test_a_gpu_is_given_its_properties(tiny, monkeypatch):
    compile_model, asked = ov.Core.compile_model, {}

    def on_the_cpu_instead(core, graph, device, properties):
        asked[device] = properties
        return compile_model(core, graph, "CPU", properties)

    monkeypatch.setattr(openvino_core, "processor_name", lambda device: "a graphics card")
    monkeypatch.setattr(ov.Core, "compile_model", on_the_cpu_instead)
    load_pair(target=tiny["target"], device="GPU", precision="fp32")
    assert asked["GPU"]["INFERENCE_PRECISION_HINT"] == "f32"


@on_x86
@pytest.mark.parametrize(("threads", "cores"), [(None, "PCORE_ONLY"), (2, "ANY_CORE")])
def test_threads_are_never_pinned_and_keep_to_fast_cores_unless_counted(tiny, monkeypatch, threads, cores):
    monkeypatch.setattr(machine, "thread_limit", lambda _: threads)
    compiled = load_pair(target=tiny["target"]).target.request.get_compiled_model()
    assert not compiled.get_property("ENABLE_CPU_PINNING")
    assert compiled.get_property("SCHEDULING_CORE_TYPE").name == cores


@on_x86
def test_kernels_that_compile_and_then_fail(tiny, monkeypatch):
    paged, failing = selection.ModelLoader._paged, {64}

    def sometimes(self, *arguments):
        if self._properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] in failing:
            raise RuntimeError("Exception from node.cpp:\nno primitive.\n")
        return paged(self, *arguments)

    monkeypatch.setattr(selection.ModelLoader, "_paged", sometimes)
    record = race(load_pair(target=tiny["target"]), "one", max_new_tokens=4)
    assert record.identical
    assert "dynamic quantization fails on this CPU" in record.setup.notes[-1]
    failing.add(0)
    with pytest.raises(UserError, match=r"can't run .* on CPU: no primitive\. Try another"):
        load_pair(target=tiny["target"])


def talkative_job(out):
    kinds = [stat.S_IFMT(os.fstat(stream).st_mode) for stream in range(3)]
    assert stat.S_IFIFO not in kinds, "a pipe"
    for stream in (sys.stdout, sys.stderr):
        print("x" * 1_000_000, file=stream, flush=True)
    Path(out, "read").write_text(repr(sys.stdin.read()))


def test_a_converter_has_no_pipe_to_hang_on_in_windows(tmp_path):
    jobs.run_job(talkative_job, tmp_path, "Converting", silent)
    assert (tmp_path / "read").read_text() == "''"


def test_pip_admits_only_the_pythons_that_our_pins_support():
    allowed = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["requires-python"])
    pins = [
        metadata(line.partition("==")[0])
        for line in (ROOT / "requirements.txt").read_text().splitlines()
        if "==" in line
    ]

    def is_supported(python):
        has_wheels = f"Programming Language :: Python :: {python}" in metadata("torch").get_all("Classifier")
        return has_wheels and all(python in SpecifierSet(pin["Requires-Python"] or "") for pin in pins)

    admitted = list(allowed.filter(f"3.{minor}" for minor in range(8, 20)))
    assert admitted and admitted == list(filter(is_supported, admitted))
