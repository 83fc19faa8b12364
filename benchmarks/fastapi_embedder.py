"""sentence-transformers behind FastAPI, as a team would write it for OpenAI's route."""

import base64

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer

from benchmarks.prose import EMBEDDER_REPO

app, model = FastAPI(), SentenceTransformer(EMBEDDER_REPO, device="cpu")


class Request(BaseModel):
    """The fields that the benchmark sends."""

    input: list[str]


@app.get("/health")
async def health():
    return {}


@app.post("/v1/embeddings")
async def embeddings(request: Request):
    """On the event loop: calls from a pool of threads would only fight over the cores."""
    rows = model.encode(request.input, show_progress_bar=False)
    data = [{"index": at, "embedding": base64.b64encode(row).decode()} for at, row in enumerate(rows)]
    return JSONResponse({"object": "list", "data": data})
