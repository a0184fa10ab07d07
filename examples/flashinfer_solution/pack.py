"""Prints solution.py as the JSON that FlashInfer-Bench reads."""

import json
from pathlib import Path
from typing import Any


def solution() -> dict[str, Any]:
    source = Path(__file__).with_name("solution.py")
    return {
        "name": "octomoe",
        "definition": "moe_fp8_block_scale_ds_routing_topk8_ng8_kg4_e32_h7168_i2048",
        "author": "octomoe",
        "description": "One call of octomoe, with the routing fused in.",
        "spec": {
            "language": "python",
            "target_hardware": ["NVIDIA H100", "NVIDIA H200"],
            "entry_point": f"{source.name}::run",
            "dependencies": ["octomoe"],
            "destination_passing_style": False,
        },
        "sources": [{"path": source.name, "content": source.read_text()}],
    }


if __name__ == "__main__":
    print(json.dumps(solution(), indent=2))
