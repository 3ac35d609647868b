"""What a kubelet and its container runtime do to a container's command and to its output."""

import re

MAX_ENTRY_BYTES = 16384


def expanded(text, variables):
    """`$$` becomes `$`, and `$(NAME)` its value, if it has one."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def process_of(container):
    """The words and the variables of a container, which is given as the API has it."""
    variables = {}
    for variable in container.get("env", ()):
        variables[variable["name"]] = expanded(variable.get("value", ""), variables)
    return [
        expanded(word, variables) for word in (*container.get("command", ()), *container.get("args", ()))
    ], variables


def log_entries(pending):
    """Takes whole entries from the front of one stream's output: a line, or 16 KiB of a longer one."""
    while (end := pending.find(b"\n", 0, MAX_ENTRY_BYTES) + 1) or len(pending) >= MAX_ENTRY_BYTES:
        yield bytes(pending[: end or MAX_ENTRY_BYTES])
        del pending[: end or MAX_ENTRY_BYTES]
