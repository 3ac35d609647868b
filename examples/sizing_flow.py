"""From an estimate, through a short profiled trial, to the cheapest machine. It needs torch and transformers.

Run it with: python examples/sizing_flow.py run
"""

from metaflow import FlowSpec, Parameter, current, resources, step

import gpucal_flow as gc
from gpucal_flow import gpu_profile

# A small GPT-2, so that the example also runs on a laptop. A config.json or a Hugging Face id would do as well.
CONFIG = {"model_type": "gpt2", "n_layer": 4, "n_head": 4, "n_embd": 256, "n_positions": 256, "vocab_size": 8192}
SEQ = 256


def train(batch: int, steps: int) -> None:
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = GPT2LMHeadModel(GPT2Config.from_dict(CONFIG, bos_token_id=0, eos_token_id=0)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(steps):
        tokens = torch.randint(CONFIG["vocab_size"], (batch, SEQ), device=device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


class SizingFlow(FlowSpec):
    batch = Parameter("batch", default=8)
    steps = Parameter("steps", default=1000, help="The length of the trial. Use about 10 without a GPU.")

    @step
    def start(self) -> None:
        estimate = gc.estimate(CONFIG, method="full", precision="fp32", batch=self.batch, seq=SEQ)
        print(f"By formula, it needs {estimate.required_gib:.1f} GiB.")
        self.estimate = estimate.to_dict()
        self.next(self.trial)

    @gpu_profile
    @resources(gpu=1, cpu=4, memory=16384)
    @step
    def trial(self) -> None:
        train(self.batch, self.steps)
        self.trial_task = current.pathspec
        self.next(self.end)

    @step
    def end(self) -> None:
        # The measurement overrides the estimate, unless the trial was too short to show its peak.
        choice = gc.pick(self.estimate, self.trial_task, provider="aws,gcp,azure")
        print(choice)
        self.choice = choice.to_dict()


if __name__ == "__main__":
    SizingFlow()
