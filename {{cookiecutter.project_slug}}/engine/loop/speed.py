"""A GPU's peak arithmetic, for the share of it that a run uses: model FLOPs utilisation, or MFU."""

import torch

# The makers' figures for dense 16-bit products with 32-bit sums. The first name that fits counts.
PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "A40": 150,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "V100 SXM2": 125,
    "T4": 65,
    "RTX 4090": 165,
    "RTX 3090": 71,
}


def find_peak_tflops(device: torch.device, precision: str) -> float | None:
    """None where it is not known."""
    if device.type != "cuda" or precision == "fp32":
        return None
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split())
    if words & {"MIG", "Laptop", "Ti", "D"}:  # a part of a GPU, or another one of a like name
        return None
    return next((peak for name, peak in PEAK_TFLOPS.items() if set(name.split()) <= words), None)
