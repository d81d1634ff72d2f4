"""Handing a policy on: to LeRobot, to ONNX, to the Hub."""
