"""Quantised checkpoints: which matrices are in which format, and what training does with them."""

import json

import pytest

import gpucal_flow as gc
from benchmarks.estimates import DATA
from benchmarks.serving import GPT_OSS_120B, LLAMA_8B, QWEN_30B

# Qwen3 30B-A3B's parameters: in its experts, in its attention, and in all.
EXPERTS, ATTENTION, ALL = 48 * 128 * 3 * 2048 * 768, 48 * 2048 * 2 * (4096 + 512), 30_532_122_624


def weights_gib(model, **options):
    return gc.estimate(model, method="inference", gpu="H200", **options).parts["weights"]


def group(bits, kind, size=None, targets=("Linear",)):
    return {"weights": {"num_bits": bits, "type": kind, "group_size": size}, "targets": list(targets)}


@pytest.mark.skipif(not DATA.is_dir(), reason="the configs are not here")
@pytest.mark.parametrize(
    ("folder", "quantization", "gib", "fit"),
    [
        ("llama-3.1-70b-fp8", "fp8", 67.7, "fits"),
        ("llama-3.1-70b-fp8/config.json", "fp8", 67.7, "fits"),
        ("qwen3-235b-nvfp4", "nvfp4", 124.9, "does not fit"),
        ("gpt-oss-20b", "mxfp4", 12.8, "fits"),
        ("deepseek-v3", "fp8", 626.8, "does not fit"),
    ],
)
def test_published_checkpoints_on_an_h200(folder, quantization, gib, fit):
    found = gc.estimate(DATA / "model-configs" / folder, method="inference", gpu="H200")
    assert (found.settings["quantization"], found.cards[0].fit) == (quantization, fit)
    assert found.parts["weights"] == pytest.approx(gib, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "expert_bits", "attention_bits"),
    [
        ({"quant_method": "mxfp4"}, 4.25, 16),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "mlp.gate", "lm_head", "mtp.layers.0"]}, 8, 8),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn"]}, 8, 16),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, 4.25, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, 4.625, 4.625),
        ({"quant_algo": "NVFP4", "ignore": ["model.language_model.layers.*.self_attn*"]}, 4.5, 16),
        ({"quant_algo": "NVFP4", "exclude_modules": [f"model.layers.{n}" for n in range(24)]}, 10.25, 10.25),
        ({"config_groups": {"0": group(4, "int", 32)}, "ignore": ["re:.*self_attn.*", "re:.*mlp.gate$"]}, 4.5, 16),
        ({"config_groups": {"0": group(8, "float"), "1": group(4, "float", 32, [r"re:.*experts\.\d+\."])}}, 4.25, 8),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {f"model.layers.{n}.mlp.experts.7.w1": {"quant_algo": "NVFP4"} for n in range(48)}
                | {f"model.layers.{n}.self_attn": {"quant_algo": "FP8"} for n in range(24)},
            },
            4.5,
            12,
        ),
    ],
)
def test_each_matrix_is_in_the_format_that_the_checkpoint_gives_it(settings, expert_bits, attention_bits):
    bits = EXPERTS * expert_bits + ATTENTION * attention_bits + (ALL - EXPERTS - ATTENTION) * 16
    assert weights_gib(QWEN_30B | {"quantization_config": settings}) == pytest.approx(bits / 8 / 2**30, abs=0.001)


@pytest.mark.parametrize(
    ("wrapper", "keys"),
    [
        ("kimi_k25", {"quantization_config": {"config_groups": {"0": group(4, "int", 32)}}}),
        ("qwen3_vl_moe", {"compression_config": {"config_groups": {"0": group(8, "float")}}}),
        ("qwen3_vl_moe", {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}),
    ],
)
def test_the_quantization_may_be_in_the_language_models_own_config(wrapper, keys):
    nested = weights_gib({"model_type": wrapper, "text_config": QWEN_30B | keys})
    assert nested == weights_gib(QWEN_30B | keys) < 0.6 * weights_gib(QWEN_30B)


def test_the_file_beside_a_config_gives_the_weights_and_the_cache_their_types(tmp_path):
    (tmp_path / "a_config.json").write_text(json.dumps(LLAMA_8B))
    (tmp_path / "b_config.json").write_text(json.dumps(LLAMA_8B))
    settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "a_hf_quant_config.json").write_text(json.dumps(settings), "utf-8-sig")
    ours, other = (gc.estimate(tmp_path / f"{name}_config.json", method="inference", gpu="L4") for name in "ab")
    assert (ours.settings["quantization"], other.settings["quantization"]) == ("fp8", "none")
    assert ours.parts["kv_cache"] == other.parts["kv_cache"] / 2
    assert weights_gib(tmp_path / "a_config.json", quantization="none") == other.parts["weights"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "hf_quant_config.json: it is not valid JSON"),
        ('{"quantization": {"quant_algo": "FP3"}}', "unknown format, 'fp3'"),
        ('{"quantization": {"quant_algo": "FP8", "exclude_modules": "lm_head"}}', "exclude_modules must be a list"),
        ('{"quantization": {"quant_algo": "FP8", "exclude_modules": ["re:("]}}', "not a regular expression"),
        ('{"quantization": {"quant_algo": "FP8", "exclude_modules": ["re:(.*)*!"]}}', "repeats a group"),
    ],
)
def test_a_bad_quantisation_is_refused_and_never_taken_for_none(tmp_path, text, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    (tmp_path / "hf_quant_config.json").write_text(text)
    with pytest.raises(gc.GpucalError, match=message):
        gc.estimate(tmp_path)


def test_a_format_that_cannot_be_trained_through_is_served_by_default_and_dequantised_to_train():
    assert gc.estimate(GPT_OSS_120B, gpu="L4").settings["method"] == ("inference",)
    tuned = gc.estimate(GPT_OSS_120B, lora_rank=8, lora_targets="q", gpu="L4")
    assert (tuned.settings["method"], tuned.settings["quantization"]) == (("lora",), "none")
    assert tuned.parts["weights"] == pytest.approx(2 * tuned.parameters / 2**30, rel=0.001)
    assert any("dequantised" in note for note in tuned.notes)
    with pytest.raises(gc.GpucalError, match="nvfp4 is for inference"):
        gc.estimate(LLAMA_8B, method="qlora", quantization="nvfp4")


def test_all_the_weights_of_an_fp8_checkpoint_can_be_trained_in_16_bits():
    stored = LLAMA_8B | {"quantization_config": {"quant_method": "fp8"}}
    assert gc.estimate(stored, method="full", gpu="L4").parts == gc.estimate(LLAMA_8B, gpu="L4").parts
