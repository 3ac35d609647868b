"""Models without a formula, which transformers builds on the meta device."""

import json
import sys

import pytest

import gpucal_flow as gc
from benchmarks.serving import LLAMA_8B
from gpucal_flow.sizing.memory import child, meta_device
from gpucal_flow.sizing.memory.families import FAMILIES

# Falcon 7B: one fused matrix for queries, keys and values, and one KV head.
FALCON = {"model_type": "falcon", "hidden_size": 4544, "num_hidden_layers": 32, "num_attention_heads": 71}
RUNS_CODE = "import pathlib; pathlib.Path(__file__).with_name('ran').touch()"


@pytest.fixture
def in_this_process(monkeypatch):
    """Spares each case a process that imports torch."""
    import torch

    from gpucal_flow.sizing.memory import meta_worker

    def ask(_worker, orders, *_, **__):
        return json.loads(json.dumps(meta_worker.inspect_model(json.loads(orders)), default=str))

    monkeypatch.setattr(child, "ask", ask)
    for module, name in ((torch.utils, "swap_tensors"), (torch.nn.init, "_no_grad_trunc_normal_")):
        monkeypatch.setattr(module, name, getattr(module, name))  # the worker replaces them


def with_its_own_code(folder, config):
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "own.py").write_text(RUNS_CODE)
    (folder / "config.json").write_text(json.dumps(config | code | {"_attn_implementation": "acme/kernel"}))
    return folder


def test_without_transformers_it_is_not_covered_and_no_typo_is_guessed(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(gc.GpucalError, match=r"'gpt_neo' is not covered by formula\..*pip install") as refusal:
        gc.estimate(LLAMA_8B | {"model_type": "gpt_neo"})
    assert "gpt_neox" not in str(refusal.value)


def test_a_known_tower_before_an_unknown_language_model_has_no_formula(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(gc.GpucalError, match="'cohere2_moe' is not covered by formula"):
        gc.estimate({"model_type": "mistral3", "text_config": LLAMA_8B | {"model_type": "cohere2_moe"}})


@pytest.mark.xdist_group("transformers")
@pytest.mark.usefixtures("in_this_process")
class TestWithTransformers:
    def test_the_count_is_exact_and_the_cache_is_inferred(self, tmp_path):
        found = gc.estimate(with_its_own_code(tmp_path, FALCON), method="inference", batch=64, gpu="L4")
        assert (found.parameters, found.rough, found.notes[0][:5]) == (6_921_720_704, True, "Rough")
        assert found.parts["kv_cache"] == 64 * 2048 * 32 * 2 * 64 * 2 / 2**30
        assert not (tmp_path / "ran").exists()

    def test_a_type_that_only_its_own_code_builds_is_not_covered(self, tmp_path):
        with pytest.raises(gc.GpucalError, match=r"'lama' is not covered: .* own code, .* is never run") as refusal:
            gc.estimate(with_its_own_code(tmp_path, LLAMA_8B | {"model_type": "lama"}))
        assert ("llama" in str(refusal.value), (tmp_path / "ran").exists()) == (False, False)

    @pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3_text", "qwen3_next", "deepseek_v3"])
    def test_what_is_inferred_is_near_the_formula_where_there_is_one(self, monkeypatch, family):
        from transformers import AutoConfig

        config = AutoConfig.for_model(family, num_hidden_layers=8)
        jobs = ({"method": "inference", "seq": 32_768}, {"method": "full", "seq": 4096})
        by_formula = [gc.estimate(config, gpu="B200", **job) for job in jobs]
        monkeypatch.delitem(FAMILIES, family)
        for job, expected in zip(jobs, by_formula, strict=True):
            found = gc.estimate(config, gpu="B200", **job)
            assert (found.rough, found.allocated_gib) == (True, pytest.approx(expected.allocated_gib, rel=0.05))
            assert found.parts["kv_cache"] == pytest.approx(expected.parts["kv_cache"], rel=0.01)

    @pytest.mark.parametrize(
        ("model_type", "keys", "tokens", "values"),
        [
            ("starcoder2", {"num_hidden_layers": 2, "sliding_window": 4096}, 2 * 4096, 2 * 2 * 128),
            ("inkling_text", {"num_hidden_layers": 2, "layer_types": ["hybrid_sliding"] * 2}, 2 * 512, 2 * 16 * 128),
            ("gemma3n_text", {"num_hidden_layers": 10, "num_kv_shared_layers": 5}, 32_768 + 4 * 512, 2 * 2 * 256),
            ("longcat_flash", {"num_layers": 2, "num_hidden_layers": 4}, 4 * 32_768, 512 + 64),
            ("zamba2", {"num_hidden_layers": 3, "layers_block_type": ["hybrid"] * 3}, 3 * 32_768, 2 * 32 * 160),
        ],
        ids=["one window", "a window by another name", "a shared cache", "two attentions a layer", "shared weights"],
    )
    def test_the_cache_is_that_of_the_layers_that_keep_one(self, model_type, keys, tokens, values):
        config = {"model_type": model_type} | keys
        found = gc.estimate(config, method="inference", seq=32_768, gpu="B200")
        assert found.parts["kv_cache"] == pytest.approx(tokens * values * 2 / 2**30, rel=0.01)

    @pytest.mark.slow
    @pytest.mark.parametrize("model_type", ["resnet", "swin", "dinov2"])
    def test_a_vision_model_is_sized_from_a_trace_of_one_image(self, monkeypatch, model_type):
        import torch
        from transformers import AutoConfig, AutoModelForImageClassification

        config = AutoConfig.for_model(model_type)
        found = gc.estimate(config, batch=64, precision="fp32")
        monkeypatch.undo()
        batch = {"pixel_values": torch.zeros(64, 3, 224, 224), "labels": torch.zeros(64, dtype=torch.long)}
        traced = gc.estimate(lambda: AutoModelForImageClassification.from_config(config), batch)
        assert found.parameters == traced.parameters
        assert 0.95 < found.allocated_gib / traced.allocated_gib < 1.2  # Swin is 16% high

    @pytest.mark.slow
    @pytest.mark.timeout(1200)
    @pytest.mark.filterwarnings("ignore")
    def test_nearly_every_causal_language_model_is_counted(self, monkeypatch):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        errors = {}
        for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            try:
                saved = json.loads(AutoConfig.for_model(model_type).to_json_string())
                with torch.device("meta"):
                    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type)).num_parameters()
            except Exception:  # noqa: BLE001 (transformers cannot build it from its default config)
                continue
            errors[model_type] = abs(gc.estimate(saved, gpu="B200").parameters / built - 1)
        missed = {name: error for name, error in errors.items() if error > 0.02}
        print(f"{len(errors) - len(missed)} of {len(errors)} are within 2%; not {missed}")
        assert len(errors) > 100
        assert len(missed) <= 0.05 * len(errors)


@pytest.mark.slow
def test_the_command_builds_it_in_another_process(gpucal, tmp_path):
    found = json.loads(gpucal("estimate", with_its_own_code(tmp_path, FALCON), "--json").stdout)
    assert (found["parameters"], found["rough"], (tmp_path / "ran").exists()) == (6_921_720_704, True, False)
    done = gpucal("estimate", with_its_own_code(tmp_path, FALCON | {"num_attention_heads": 70}))
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "cannot build it" in done.stderr


def test_a_build_that_takes_too_long_is_ended(monkeypatch):
    monkeypatch.setattr(meta_device, "TIMEOUT_S", 0.01)
    with pytest.raises(gc.GpucalError, match="did not build it within"):
        gc.estimate(FALCON)
