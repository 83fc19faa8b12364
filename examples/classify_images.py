"""Name what photos show, with a Triton repository: a Python decoder, ResNet-18 and a Python step, as one ensemble.

pip install '.[torch]' safetensors pillow 'tritonclient[grpc]'
python examples/classify_images.py --fetch examples/image_repository
tensorpier-server --model-repository examples/image_repository
python examples/classify_images.py photo.jpg
"""

import argparse
import json
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton


def fetch(repository):
    """Adds what git does not hold: the classifier, and the names of ImageNet's classes."""
    from export_resnet import export, pretrained
    from huggingface_hub import hf_hub_download

    (repository / "resnet/1").mkdir(exist_ok=True)
    export(pretrained(18), repository / "resnet/1/model.pt2")
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    (repository / "name/labels.txt").write_text("\n".join(labels[str(at)] for at in range(1000)), "utf-8")


def classify(client, file):
    tensor = triton.InferInput("file", [1, 1], "BYTES")
    tensor.set_data_from_numpy(np.array([[file]], object))
    return client.infer("classify", [tensor]).as_numpy("name").item().decode()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("photos", nargs="*", type=Path)
    parser.add_argument("--fetch", metavar="REPOSITORY", type=Path)
    parser.add_argument("--address", default="localhost:8001")
    arguments = parser.parse_args()
    if arguments.fetch:
        fetch(arguments.fetch)
    with triton.InferenceServerClient(arguments.address) as client:
        for photo in arguments.photos:
            try:
                print(f"{photo.name}: {classify(client, photo.read_bytes())}")
            except triton.InferenceServerException as error:
                print(f"{photo.name}: {error}")


if __name__ == "__main__":
    main()
