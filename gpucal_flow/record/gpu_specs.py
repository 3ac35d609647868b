"""What healthy cards have been measured to sustain. Never a datasheet's figure: they reach 37% to 87% of it.

Sources: the README of huggingface/gpu-fryer (8192-cubed bf16 GEMM, sustained); NVIDIA's developer forum
(the T4, in fp16); the comments of NVIDIA/DCGM's nvvs/diag-skus.yaml.in and cissieAB/ifarm-gpus (memory).
"""

from typing import NamedTuple

REFERENCE_MATRIX_SIZE = 8192


class Reference(NamedTuple):
    tflops: float | None = None
    memory_gb_s: float | None = None


# By the driver's exact name: an L4 is not an L40S, and an H200 is not a GH200.
REFERENCES = {
    "Tesla T4": Reference(24, 244),
    "NVIDIA A10G": Reference(None, 484),
    "NVIDIA L4": Reference(None, 265),
    "NVIDIA L40S": Reference(None, 700),
    "NVIDIA A100-PCIE-40GB": Reference(224, None),
    "NVIDIA A100 80GB PCIe": Reference(None, 1607),
    "NVIDIA A100-SXM4-80GB": Reference(270, 1564),
    "NVIDIA H100 80GB HBM3": Reference(730, 2540),
    "NVIDIA H100 NVL": Reference(None, 2725),
    "NVIDIA H200": Reference(None, 3110),
    "NVIDIA GH200 480GB": Reference(705, None),
    "NVIDIA B200": Reference(None, 5430),
    "NVIDIA GB200": Reference(1550, None),
}
