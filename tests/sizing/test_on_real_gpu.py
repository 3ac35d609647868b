"""`pytest -m gpu`: estimates against the peaks that CUDA's allocator reports."""

import pytest

import gpucal_flow as gc
from tests.sizing import real_runs

pytestmark = pytest.mark.gpu

# Large enough that the libraries' workspaces are small beside it, and small enough for a 16 GB card.
LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12, "num_attention_heads": 16}


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch cannot use a GPU")
    return module


def check(torch, estimate, model, loss):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    allocated_gib, reserved_gib = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
    print(f"estimated {estimate.allocated_gib:.2f} GiB; allocated {allocated_gib:.2f}, reserved {reserved_gib:.2f}")
    assert estimate.allocated_gib == pytest.approx(allocated_gib, rel=0.15)
    assert estimate.required_gib > reserved_gib


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_formula(torch, checkpointing):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**LLAMA, use_cache=False)
    model = transformers.LlamaForCausalLM(config).cuda().train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    tokens = torch.randint(config.vocab_size, (4, 512), device="cuda")
    estimate = gc.estimate(config, batch=4, seq=512, precision="fp32", checkpointing=checkpointing)
    check(torch, estimate, model, lambda: model(tokens, labels=tokens).loss)


def test_the_trace(torch):
    model, tokens = real_runs.transformer().cuda(), torch.zeros(128, 512, dtype=torch.long, device="cuda")
    check(torch, gc.estimate(real_runs.transformer, tokens), model, lambda: model(tokens).mean())
