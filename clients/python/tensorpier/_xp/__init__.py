"""`Client.xp`: the Python array API, recorded as ONNX ops and run as graphs."""
