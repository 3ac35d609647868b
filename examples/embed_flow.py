"""Embeds texts with all-MiniLM-L6-v2: first as it is often written, and then as the card advises.

pip install torch transformers
python examples/embed_flow.py run --run-id-file slow.txt
python examples/embed_flow.py run --fixed true --run-id-file fixed.txt
gpucal compare EmbedFlow/$(cat slow.txt)/embed EmbedFlow/$(cat fixed.txt)/embed
"""

import itertools
from pydoc_data.topics import topics

from metaflow import FlowSpec, Parameter, current, resources, step

import gpucal_flow as gc
from gpucal_flow import gpu_profile

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def load(folder: str):
    import torch
    from transformers import AutoModel

    on_a_gpu = torch.cuda.is_available()
    model = AutoModel.from_pretrained(folder, dtype=torch.float16 if on_a_gpu else torch.float32)
    return model.to("cuda" if on_a_gpu else "cpu")


def vectors_of(model, tokens):
    """The mean over the real tokens, at unit length, as the model's own card has it."""
    import torch

    with torch.inference_mode():
        tokens = tokens.to(model.device)
        summed = (model(**tokens).last_hidden_state.float() * tokens["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(summed).cpu()


class EmbedFlow(FlowSpec):
    fixed = Parameter("fixed", default=False, type=bool, help="Load the model once, and pad as little as can be.")
    texts = Parameter("texts", default=20_000)
    batch = Parameter("batch", default=64)
    tokens = Parameter("tokens", default=256, help="The most in a text.")

    @step
    def start(self) -> None:
        lines = [line.strip() for text in topics.values() for line in text.splitlines()]  # Python's own reference
        self.lines = list(itertools.islice(itertools.cycle(line for line in lines if " " in line), self.texts))
        self.next(self.embed)

    @gpu_profile
    @resources(gpu=1, cpu=4, memory=8000)
    @step
    def embed(self) -> None:
        import numpy as np
        from huggingface_hub import snapshot_download
        from transformers import AutoTokenizer

        folder = snapshot_download(MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
        tokenizer, model = AutoTokenizer.from_pretrained(folder), None
        options = {"padding": True if self.fixed else "max_length", "truncation": True, "max_length": self.tokens}
        order = np.arange(len(self.lines))
        if self.fixed:
            order = np.argsort([len(ids) for ids in tokenizer(self.lines)["input_ids"]])
        self.vectors = np.empty((len(order), 384), np.float32)
        for start in range(0, len(order), self.batch):
            rows = order[start : start + self.batch]
            if model is None or not self.fixed:
                model = load(folder)
            tokens = tokenizer([self.lines[row] for row in rows], return_tensors="pt", **options)
            self.vectors[rows] = vectors_of(model, tokens).numpy()
        self.embedded_in = current.pathspec
        self.next(self.end)

    @step
    def end(self) -> None:
        print(gc.load(self.embedded_in))


if __name__ == "__main__":
    EmbedFlow()
