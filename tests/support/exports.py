import importlib
import sys
from pathlib import Path


def onnx_policy(folder, **options):
    """Through the loop that the export carries."""
    sys.path.insert(0, str(Path(folder).absolute()))
    try:
        return importlib.import_module("onnx_policy").OnnxPolicy(folder, **options)
    finally:
        sys.path.pop(0)
        for name in [name for name in sys.modules if name.startswith("onnx_policy")]:
            del sys.modules[name]
