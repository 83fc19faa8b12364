"""Rank sentences by how close they are in meaning to a question, with MiniLM.

pip install 'tokenizers>=0.23,<1'
tensorpier-server --model minilm=hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
python examples/sentence_search.py "How do I make bread?"
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorpier

SENTENCES = [
    "The night train to Vienna leaves from platform four.",
    "Knead the dough, let it rise overnight and bake it in a hot oven.",
    "Our goalkeeper saved two penalties in the final.",
    "A graphics card multiplies thousands of numbers at once.",
    "Kittens sleep for most of the day.",
    "Heavy rain is expected along the coast tomorrow.",
    "The central bank left interest rates unchanged.",
]


def embed(pier, tokenizer, texts):
    """One unit vector for each text: the mean of its tokens' vectors."""
    encodings = tokenizer.encode_batch(texts)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    tokens = pier.infer("minilm", inputs)["last_hidden_state"]
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("question")
    parser.add_argument("--url", default="grpc://localhost:8001")
    arguments = parser.parse_args()

    # The file asks for padding and truncation to 128 tokens.
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    with tensorpier.Client(arguments.url) as pier:
        vectors = embed(pier, tokenizer, [arguments.question, *SENTENCES])
        scores, positions = pier.run_op("topk", [vectors[1:] @ vectors[0]], {"k": 3})
    for score, position in zip(scores, positions, strict=True):
        print(f"{score:5.2f}  {SENTENCES[position]}")


if __name__ == "__main__":
    main()
