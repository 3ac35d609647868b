"""Wrote results.pickle and results.json, when run in this folder with commit 0fc0007 installed.

Its profiles are the Metaflow samples beside this folder, which that commit stored over the scripted driver.
"""

import dataclasses
import json
import pickle
from pathlib import Path

import gpucal_flow as gc

profile, failed = (gc.load(f"../{name}.json") for name in ("metaflow-artifact", "failed-card"))
serving = gc.estimate("70B", method="inference", kv_cache_dtype="fp8", gpu="H100 SXM")
results = {
    "comparison": gc.compare(profile, failed),
    "estimate": serving,
    "pick": gc.pick(profile, provider="lambda", total_steps=1000),
    "totals": profile.totals,
    "recommendation": profile.recommendation,
    "device": profile.devices[0],
    "card": serving.cards[0],
    "split": serving.tensor_parallel[0],
}
said = {name: one.to_dict() if hasattr(one, "to_dict") else dataclasses.asdict(one) for name, one in results.items()}
Path("results.pickle").write_bytes(pickle.dumps(results, protocol=4))
Path("results.json").write_text(json.dumps(said, separators=(",", ":")) + "\n")
