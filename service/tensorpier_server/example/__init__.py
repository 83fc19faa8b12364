"""The example model, which names the colour nearest to an RGB value. examples/build_colour_model.py makes it."""

from pathlib import Path

NAME = "colours"
PATH = Path(__file__).with_name("colours.onnx")
REQUEST = {
    "inputs": [{"name": "rgb", "datatype": "FP32", "shape": [1, 3], "data": [250, 150, 20]}],
}
