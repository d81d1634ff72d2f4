"""Exporting a policy: to LeRobot, to ONNX, and to the Hub."""
