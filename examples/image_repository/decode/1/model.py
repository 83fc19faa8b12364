"""Turns JPEG or PNG files into the classifier's input. It is written for Triton's Python backend."""

import io

import numpy as np
import triton_python_backend_utils as pb_utils
from PIL import Image, ImageOps

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def pixels_of(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file), formats=["JPEG", "PNG"])).convert("RGB")
    square = np.asarray(ImageOps.fit(image, (224, 224), Image.Resampling.BICUBIC), np.float32) / 255
    return ((square - MEAN) / DEVIATION).transpose(2, 0, 1)


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        files = pb_utils.get_input_tensor_by_name(request, "file").as_numpy().ravel()
        try:
            images = np.stack([pixels_of(file) for file in files])
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as failure:
            error = pb_utils.TritonError(f"the file is not a whole image: {failure}", pb_utils.TritonError.INVALID_ARG)
            return pb_utils.InferenceResponse(error=error)
        return pb_utils.InferenceResponse([pb_utils.Tensor("images", images)])
