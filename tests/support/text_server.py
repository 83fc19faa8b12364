"""A server with a tiny Hugging Face model of each kind, keys, and front ends in processes of their own."""

import time

from tests.support import onnx_models
from tests.support.keyed_server import KeyedServer, key_of
from tests.support.metrics import Metrics
from tests.support.server import wait_until

CHAT = [{"role": "user", "content": "Which way is the harbour?"}]
PROMPT = "The pier reaches"
TEXTS = ["The pier reaches far into the bay.", "Boats", "Grüße aus Köln, 你好 🌊"]
GREEDY = {"max_tokens": 12, "temperature": 0}
LONGEST = 30_000  # tokens, which take the model minutes


class TextServer(KeyedServer):
    def __init__(self, folder):
        from tests.support import text_models

        self.models = folder / "models"
        text_models.decoder(self.models / "chat", max_position_embeddings=LONGEST + 100)
        text_models.embedder(self.models / "embedder", prompts={"query": "query: "})
        text_models.encoder(self.models / "ranker", labels=1)
        (self.models / "scale.onnx").write_bytes(onnx_models.scale(2).SerializeToString())
        tenants = {"ada": {}, "searcher": {"models": ["embedder", "ranker"]}}
        super().__init__(folder, tenants, "--frontends=3", models=self.models, access_log=True)

    def openai(self, kind=None, tenant="ada", **options):
        import openai

        return (kind or openai.OpenAI)(base_url=f"{self.url('http')}/v1", api_key=key_of(tenant), **options)

    def generated_tokens(self):
        with self.tenant("ada") as pier:
            return pier.usage()[0]["generated_tokens"]

    def cancellations(self):
        return Metrics(self).total("cancelled_requests_total")

    def wait_for_cancellation(self, before):
        """Until one more request has been cancelled, and the model has stopped."""

        def is_idle():
            runs = self.statistics("chat")["execution_count"], self.generated_tokens()
            time.sleep(0.2)
            return runs == (self.statistics("chat")["execution_count"], self.generated_tokens())

        wait_until(lambda: self.cancellations() > before)
        wait_until(is_idle, seconds=20)
