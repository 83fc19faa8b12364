"""Sends `count` squares from a thread of its own. A negative count ends in an error."""

import threading

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def send_squares(sender, count):
    for number in range(abs(count)):
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("square", np.int32([number**2]))]))
    if count < 0:
        error = pb_utils.TritonError("it ran out", pb_utils.TritonError.INVALID_ARG)
        sender.send(pb_utils.InferenceResponse(error=error), flags=FINAL)
    else:
        sender.send(flags=FINAL)


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            count = pb_utils.get_input_tensor_by_name(request, "count").as_numpy().item()
            threading.Thread(target=send_squares, args=(request.get_response_sender(), count), daemon=True).start()
