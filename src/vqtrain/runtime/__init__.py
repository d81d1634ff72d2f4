"""Running a policy with NumPy alone. An ONNX export carries a copy of this package, so its imports are relative."""
