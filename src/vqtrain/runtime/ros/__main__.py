"""In an ONNX export's folder: `python3 -m onnx_policy.ros [--ros-args ...]`."""

import sys
from pathlib import Path

from ..inputs import BadInput
from ..onnx_policy import OnnxPolicy
from .node import run_node

try:
    run_node(OnnxPolicy(Path(__file__).parents[2], background=True, limit_rate=False), sys.argv[1:])
except BadInput as error:
    sys.exit(f"Error: {error}")
