"""A setting's name in the user's own code, and its place there."""

from gpucal_flow.model.set_up import SetUp

_LOADER_ARGUMENTS = {"loader_workers": "num_workers"}
# By `SetUp.trainer`.
_LOADER_OWNERS = {
    None: "{} on the DataLoader",
    "transformers": "dataloader_{} in TrainingArguments",
    "pipeline": "{} in the pipeline's call",
}
_BATCHERS: dict[str | None, str] = {
    "transformers": "Set per_device_eval_batch_size={size} in TrainingArguments",
    "pipeline": "Give the pipeline{place} all the inputs in one call, with batch_size={size}",
    "sentence-transformers": "Give encode(){place} all the texts in one call, with batch_size={size}",
}


def argument(set_up: SetUp, setting: str, value: object, *, now: object = None) -> str:
    """The change as text, such as "num_workers=8 (now 0) on the DataLoader at train.py:12"."""
    name = _LOADER_ARGUMENTS.get(setting, setting)
    change = f"{name}={value}" if now is None else f"{name}={value} (now {now})"
    return _LOADER_OWNERS.get(set_up.trainer, _LOADER_OWNERS[None]).format(change) + at(set_up, setting)


def batch_size_change(set_up: SetUp, size: int, called_at: str | None) -> str:
    """How to give an inference batches of that size, as the start of a sentence."""
    place = f" at {called_at}" if called_at else ""
    if words := _BATCHERS.get(set_up.trainer):
        return words.format(size=size, place=place)
    if set_up.loader_workers is not None:
        return f"Set batch_size={size} on the DataLoader{at(set_up, 'loader_workers')}"
    return f"Stack {size} items into one batch for the call{place}"


def at(set_up: SetUp, setting: str, verb: str | None = None) -> str:
    place = set_up.places.get(setting)
    return "" if place is None else f" at {place}" if verb is None else f" ({verb} at {place})"
