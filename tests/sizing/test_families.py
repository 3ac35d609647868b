"""Each family's formula against the model that transformers builds."""

import pytest

import gpucal_flow as gc
from benchmarks.estimates import DATA
from benchmarks.serving import DEEPSEEK, GEMMA_27B, GPT_OSS_120B, LLAMA_8B, QWEN_30B, QWEN_397B, shape
from gpucal_flow.sizing.memory.families import FAMILIES
from tests.sizing import small_models

T5 = {"model_type": "t5", "d_model": 512, "d_ff": 2048, "num_layers": 6, "num_heads": 8, "vocab_size": 32_128}
VIT = {"model_type": "vit", "hidden_size": 768, "intermediate_size": 3072}
VIT |= {"num_hidden_layers": 12, "num_attention_heads": 12}
WHISPER = {"model_type": "whisper", "d_model": 384, "vocab_size": 51_865, "max_target_positions": 448}
for _side in ("encoder", "decoder"):
    WHISPER |= {f"{_side}_layers": 4, f"{_side}_attention_heads": 6, f"{_side}_ffn_dim": 1536}

# The counts are of what transformers 5.27.1 builds from each config on the meta device.
PUBLISHED = {
    "gpt-oss-20b": 20_914_757_184,
    "llama-4-scout": 108_225_039_360,
    "deepseek-v3": 671_026_404_352,
    "qwen3-vl-8b": 8_767_123_696,
    "qwen3.5-35b-a3b": 35_107_181_936,
    "gemma-4-26b-a4b": 25_805_933_872,
    "llama-3.1-70b-fp8": 70_553_706_496,
    "qwen3-235b-nvfp4": 235_093_634_560,
}
# mistralai/Mistral-Small-4-119B-2603: latent attention and experts, under the model type of its dense predecessors.
MISTRAL_4 = shape("mistral4", 4096, 36, 32, 32, 12288, 131_072, moe_intermediate_size=2048, n_shared_experts=1)
MISTRAL_4 |= {
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
OURS = [
    ({"model_type": "mistral3", "text_config": MISTRAL_4, "vision_config": {}}, 119_401_298_944),
    (T5, 60_506_624),
    (VIT, 85_800_194),
    (WHISPER, 37_760_640),
    (shape("modernbert", 768, 22, 12, 12, 1152, 50_368, norm_bias=False), 149_655_232),
    (DEEPSEEK, 671_026_404_352),
    (shape("gemma4_text", 2304, 30, 8, 4, 9216, 262_144, global_head_dim=512), 5_077_177_856),
    (
        shape("minimax_m2", 3072, 62, 48, 8, 1536, 200_064, head_dim=128, num_experts=256, top_k_experts=8),
        228_689_748_992,
    ),
]
# What transformers has no class for.
NOT_IN_TRANSFORMERS = {"qwen", "kimi_k2", "deepseek_ref", "minimax_m3", "mimo_v2"}
WITH_TOWERS = [name for name, family in FAMILIES.items() if family.tower]


@pytest.mark.skipif(not DATA.is_dir(), reason="the configs are not here")
@pytest.mark.parametrize("folder", PUBLISHED)
def test_a_published_config_is_counted_within_a_hundredth_and_sized_for_every_method(folder):
    found = gc.estimate(DATA / "model-configs" / folder, method="full,lora,qlora,grpo,inference", gpu="B200")
    assert (found.parameters, found.rough) == (pytest.approx(PUBLISHED[folder], rel=0.01), False)
    assert found.phases["full"] > found.phases["lora"] > found.phases["inference"]


@pytest.mark.parametrize(("config", "built"), OURS, ids=[config["model_type"] for config, _ in OURS])
def test_other_families_are_counted_within_a_thousandth(config, built):
    assert gc.estimate(config, method="inference", gpu="B200").parameters == pytest.approx(built, rel=0.001)


def test_a_tower_is_added_to_the_language_model_that_the_config_names():
    def tower(wrapper, text):
        whole = gc.estimate({"model_type": wrapper, "text_config": text, "vision_config": {}}, gpu="B200")
        assert not whole.rough
        return whole.parameters - gc.estimate(text, gpu="B200").parameters

    assert tower("mistral3", MISTRAL_4) == tower("mistral3", LLAMA_8B | {"model_type": "mistral"})
    assert 0.4e9 < tower("kimi_k25", QWEN_30B) < 0.5e9


def test_mimo_v2_is_near_the_size_of_its_checkpoint():
    config = shape("mimo_v2", 6144, 70, 128, 8, 16384, 152_576, head_dim=192, v_head_dim=128, sliding_window=128)
    config |= {"n_routed_experts": 384, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    config |= {"moe_layer_freq": [0] + [1] * 69, "hybrid_layer_pattern": [0, 1, 1, 1, 1, 1, 1] * 10}
    # XiaomiMiMo/MiMo-V2.5-Pro's files hold 1,023B values, with three layers for multi-token prediction.
    assert gc.estimate(config, method="inference", gpu="B200").parameters == pytest.approx(1023.2e9, rel=0.003)


def test_every_family_has_a_witness():
    assert {*small_models.CONFIGS, *small_models.NEARLY_EXACT, *WITH_TOWERS, *NOT_IN_TRANSFORMERS} == set(FAMILIES)


def test_a_layer_without_experts_is_counted_as_dense():
    config = shape("qwen3_moe", 64, 4, 2, 2, 96, 100, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32)
    saved = gc.estimate(config).parameters - gc.estimate(config | {"mlp_only_layers": [0]}).parameters
    assert saved == 8 * (3 * 32 + 1) * 64 - 3 * 96 * 64


def test_t5_reads_seq_tokens_and_writes_completion_length():
    same, short = (
        gc.estimate(T5, batch=8, attention="sdpa"),
        gc.estimate(T5, batch=8, attention="sdpa", completion_length=64),
    )
    assert (same.settings["seq"], same.settings["completion_length"]) == (512, 512)
    assert short.parts["logits"] == pytest.approx(same.parts["logits"] / 8, rel=0.001)
    cache_gib = gc.estimate(T5, method="inference", batch=1024, seq=300, completion_length=20).parts["kv_cache"]
    assert cache_gib == pytest.approx(1024 * 6 * (300 + 20) * 2 * 512 * 2 / 2**30)


def test_images_and_clips_have_their_own_lengths():
    found = gc.estimate(VIT, seq=2048)
    assert (found.settings["seq"], found.allocated_gib) == (197, gc.estimate(VIT).allocated_gib)
    assert "seq was ignored: every input of this vit has the same size." in found.notes
    cache_gib = gc.estimate(WHISPER, method="inference", batch=1024).parts["kv_cache"]
    assert cache_gib == pytest.approx(1024 * 4 * (1500 + 448) * 2 * 384 * 2 / 2**30)
    with pytest.raises(gc.GpucalError, match="needs a decoder that generates text"):
        gc.estimate(WHISPER, method="grpo")


def built_count(config, task=None):
    import torch
    import transformers

    with torch.device("meta"):
        return getattr(transformers, task or "AutoModelForImageTextToText").from_config(config).num_parameters()


@pytest.mark.slow
class TestAgainstTransformers:
    @pytest.mark.skipif(not DATA.is_dir(), reason="the configs are not here")
    @pytest.mark.parametrize("folder", PUBLISHED)
    def test_the_recorded_count_is_still_that_of_the_built_model(self, folder):
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(DATA / "model-configs" / folder)
        task = "AutoModelForCausalLM" if config.architectures[0].endswith("ForCausalLM") else None
        assert built_count(config, task) == PUBLISHED[folder]

    @pytest.mark.parametrize("family", small_models.NEARLY_EXACT)
    def test_a_small_model_has_its_parameters_and_its_peak(self, family):
        import torch

        with torch.device("meta"):
            built = small_models.build(family).num_parameters()
        assert gc.estimate(small_models.config_of(family)).parameters == pytest.approx(built, rel=0.01)
        lowest = -0.3 if family in small_models.NEED_KERNELS else -0.1
        assert lowest < small_models.formula_error(family, precision="fp32") < 0.1

    @pytest.mark.parametrize("family", WITH_TOWERS)
    def test_a_tower_has_its_parameters(self, family):
        from transformers import AutoConfig

        config = AutoConfig.for_model(family, vision_config={}, **({"audio_config": {}} if family == "gemma4" else {}))
        whole = config.to_dict()
        text = gc.estimate(whole | {"vision_config": None, "audio_config": None}, method="inference").parameters
        tower = gc.estimate(whole, method="inference").parameters - text
        assert tower == pytest.approx(built_count(config) - text, rel=0.01)

    @pytest.mark.parametrize(
        "config",
        [
            GPT_OSS_120B,
            GEMMA_27B,
            QWEN_397B | {"shared_expert_intermediate_size": 1024},
            shape("gemma4_text", 1536, 36, 8, 1, 6144, 262_144, num_kv_shared_layers=20, use_double_wide_mlp=True),
        ],
        ids=lambda config: config["model_type"],
    )
    def test_a_config_that_leaves_keys_out_is_read_as_transformers_reads_it(self, config):
        from transformers import AutoConfig

        content = {key: value for key, value in config.items() if key != "quantization_config"}
        built = built_count(AutoConfig.for_model(**content), "AutoModelForCausalLM")
        assert gc.estimate(config, method="inference").parameters == pytest.approx(built, rel=0.001)
