"""ONNX's operators as ops. The engine reads their schemas, and gives no client's value to native code."""
