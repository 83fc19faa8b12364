"""Text through a real server: limits, pages, deaths, and models as steps of an ensemble."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tensorpier import OdlaStatus
from tests.support.keyed_server import KeyedServer, refusal, usage
from tests.support.server import Server, is_gone, wait_until

pytestmark = pytest.mark.slow

INVALID = OdlaStatus.INVALID_PARAM
PAGE_BYTES = 2 * 2 * 2 * 8 * 16 * 4  # keys and values, layers, heads, their width, tokens, FP32
ENSEMBLE = """
platform: "ensemble"
input { name: "prompt" data_type: TYPE_STRING dims: 1 }
output { name: "vector" data_type: TYPE_FP32 dims: [-1, 32] }
ensemble_scheduling {
  step { model_name: "short"
    input_map { key: "text_input" value: "prompt" } output_map { key: "text_output" value: "t" } }
  step { model_name: "embedder"
    input_map { key: "text_input" value: "t" } output_map { key: "embedding" value: "vector" } }
}
"""


@pytest.fixture(scope="module")
def tiny():
    from tests.support import text_models

    return text_models


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("text")
    models = folder / "models"
    tiny.decoder(models / "chat", max_position_embeddings=2048)
    tiny.decoder(models / "short", max_position_embeddings=40)
    tiny.decoder(models / "cramped")
    thinking = "{% if enable_thinking is not defined %}{% set enable_thinking = true %}{% endif %}"
    (models / "chat/chat_template.jinja").write_text(thinking + tiny.CHAT_TEMPLATE + "{{ '?' * enable_thinking }}")
    tiny.embedder(models / "embedder")
    tiny.encoder(models / "ranker", labels=1)
    weights = load_file(path := tiny.embedder(models / "overflowing") / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][tiny.UNKNOWN] = np.inf
    save_file(weights, path, {"format": "pt"})
    (models / "both").mkdir()
    (models / "both/config.pbtxt").write_text(ENSEMBLE)
    tenants = {"ada": {}, "bob": {}, "small": {"memory": 4 * PAGE_BYTES}, "few": {"max_queue": 2}}
    settings = {"model.cramped.kv_cache_memory": 13 * PAGE_BYTES, "device": "torch-cpu"}
    with KeyedServer(folder, tenants, models=models, **settings) as server:
        server.models = models
        yield server


@pytest.fixture
def pier(served):
    with served.tenant("ada", "http") as client:
        yield client


def greedy(pier, model, prompt, count):
    return pier.generate(model, prompt, max_tokens=count, temperature=0, ignore_eos=True)


def tokens_used(pier, prompt, **fields):
    inputs = {"text_input": np.array([prompt], object)}
    return pier.infer("chat", inputs, outputs=["usage"], parameters={"max_tokens": 1, **fields})["usage"].tolist()


def test_a_stream_goes_on_after_a_workers_death(served, pier, tiny):
    due = "".join(greedy(pier, "chat", tiny.SENTENCES[0], 1500))
    restarts = served.status()["worker_restarts"]
    stream = greedy(pier, "chat", tiny.SENTENCES[0], 1500)
    start = next(stream)
    served.kill_worker("torch-cpu")
    assert start + "".join(stream) == due
    assert served.status()["worker_restarts"] == restarts + 1


def test_sequences_that_outgrow_the_pages_are_set_aside_and_get_the_same_text(served, pier, tiny):
    def text(prompt):
        with served.tenant("ada") as own:
            return "".join(greedy(own, "cramped", prompt, 100))

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(text, tiny.SENTENCES)) == list(map(text, tiny.SENTENCES))
    assert "192 tokens, by its kv_cache_memory" in refusal(INVALID, list, greedy(pier, "cramped", "Boats", 200))


def test_decoders_that_take_turns_finish_prompts_that_outlast_a_turn(tmp_path, tiny):
    tokens = 12000
    pool = PAGE_BYTES * (tokens // 16 + 9)
    for name in "ab":
        tiny.decoder(tmp_path / "models" / name, max_position_embeddings=tokens + 100, num_attention_heads=16)
    settings = {"device_memory": pool * 3 // 2, "model.a.kv_cache_memory": pool, "model.b.kv_cache_memory": pool}

    def answer(model):
        with server.tenant("ada") as pier:
            inputs, fields = {"input_ids": np.full(tokens, 50, np.int32)}, {"max_tokens": 5, "temperature": 0}
            return pier.infer(model, inputs, parameters=fields, timeout=120)["text_output"][0]

    server = KeyedServer(tmp_path, {"ada": {}}, models=tmp_path / "models", device="cpu", **settings)
    with server, ThreadPoolExecutor(2) as threads:
        assert len(set(threads.map(answer, "ab"))) == 1


def test_a_prefix_is_cached_for_its_own_tenant_alone(served, pier, tiny):
    prompt = " ".join(reversed(tiny.SENTENCES))
    (length, _, first), (_, _, again) = tokens_used(pier, prompt), tokens_used(pier, prompt)
    with served.tenant("bob") as bob:
        assert (first, again, tokens_used(bob, prompt)[2]) == (0, (length - 1) // 16 * 16, 0)


def test_pages_count_against_the_quota_and_go_with_their_caller(served, pier):
    with served.tenant("small") as small:
        assert "keys and values of 64" in refusal(OdlaStatus.MEM_ERROR, list, greedy(small, "chat", "Boats", 100))
        assert sum(tokens_used(small, "Boats", ignore_eos=True, max_tokens=50)[:2]) > 50
    stream = greedy(pier, "chat", "Boats", 2000)
    next(stream)
    with served.tenant("ada") as watcher:
        assert usage(watcher)["memory_bytes"] >= PAGE_BYTES
        stream.close()
        wait_until(lambda: not usage(watcher)["memory_bytes"])


def test_unfinished_sequences_count_towards_max_queue(served):
    with served.tenant("few", retries=0) as few:
        streams = [greedy(few, "chat", "Boats", 2000) for _ in range(3)]
        next(streams[0]), next(streams[1])
        assert "max_queue" in refusal(OdlaStatus.RECOVERABLE_ERR, next, streams[2])
        for stream in streams:
            stream.close()


def test_a_text_that_is_too_long_is_refused_with_both_lengths_or_truncated(served, pier, tiny):
    import sentence_transformers as st

    long = " ".join(tiny.SENTENCES * 5)
    count = len(tiny.tokenizer(True)(long).input_ids)
    assert f"text 1 has {count} tokens, and model 'embedder' takes at most 128" in refusal(
        INVALID, pier.embed, "embedder", ["Boats", long]
    )
    assert "has over " in refusal(INVALID, pier.embed, "embedder", ["x " * 2**20])
    texts = [long, "", long * 100]
    due = st.SentenceTransformer(str(served.models / "embedder")).encode(texts)
    np.testing.assert_allclose(pier.embed("embedder", texts, truncate=True), due, atol=1e-5)
    ranker, documents = st.CrossEncoder(str(served.models / "ranker")), ["Boats", long[:300], long, long + long]
    for query in ("Boats", long[:250], long):
        due = ranker.predict([(query, each) for each in documents])
        np.testing.assert_allclose(pier.rerank("ranker", query, documents, truncate=True), due, atol=1e-5)
    assert f"has {count - 2} tokens and max_tokens is 5" in refusal(INVALID, list, greedy(pier, "short", long, 5))
    assert tokens_used(pier, long * 10, truncate=True, max_tokens=48, ignore_eos=True)[:2] == [2000, 48]


@pytest.mark.parametrize("repeats", [3, 300])
def test_a_truncated_prompt_keeps_its_first_special_token_and_leaves_room_for_an_answer(pier, tiny, repeats):
    def answer(**inputs):
        fields = {"truncate": True, "temperature": 0, "ignore_eos": True}
        outputs = pier.infer("short", inputs, outputs=["text_output", "usage"], parameters=fields)
        return outputs["text_output"][0], outputs["usage"].tolist()[:2]

    chat = [{"role": "user", "content": tiny.SENTENCES[5] * repeats}]
    ids = np.array(tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True).input_ids, np.int32)
    due = answer(input_ids=np.concatenate([ids[:1], ids[-29:]]))
    assert due[1] == [30, 10]
    assert answer(messages=np.array([json.dumps(chat)], object)) == answer(input_ids=ids) == due


def test_a_request_may_set_the_variables_that_a_chat_template_reads(pier):
    def prompt_tokens(**options):
        inputs = {"messages": np.array(['[{"role": "user", "content": "Boats"}]'], object)}
        fields = {"max_tokens": 1, "chat_template_kwargs": json.dumps(options)}
        return pier.infer("chat", inputs, outputs=["usage"], parameters=fields)["usage"][0]

    assert prompt_tokens(enable_thinking=False) == prompt_tokens() - 1
    for name in "enable_thought", "messages", "bos_token":
        assert name in refusal(INVALID, prompt_tokens, **{name: "x"})


def test_values_that_are_not_finite_are_an_error(pier):
    assert "not finite for text 1" in refusal(OdlaStatus.DL_ERROR, pier.embed, "overflowing", ["Boats", "<unk>"])


def test_many_texts_keep_their_order(pier, tiny):
    alone = pier.embed("embedder", tiny.SENTENCES)
    np.testing.assert_allclose(pier.embed("embedder", tiny.SENTENCES * 700), np.tile(alone, (700, 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("inputs", "phrase"),
    [
        ({}, "takes one of the inputs"),
        ({"text_input": [b"\xff"]}, "not UTF-8"),
        ({"text_input": [b""]}, "no tokens"),
        ({"input_ids": np.array([1, 384], np.int32)}, "from 0 to 383, but 384"),
        ({"input_ids": np.array([1], np.int32), "input_lengths": np.array([2], np.int32)}, "add up"),
        ({"messages": [b"[]"]}, "from 1 to"),
        ({"messages": [b'[{"role": "tool", "content": "x"}]']}, "role 'tool'"),
        ({"messages": [b'[{"role": "user", "content": [{"type": "image_url"}]}]']}, "image_url"),
        ({"messages": [b'[{"role": "user", "content": [{"type": "text", "content": "x"}]}]']}, "without the field"),
        ({"messages": [b'[{"role": "user", "content": "x", "images": ["AA=="]}]']}, "has images"),
        *(
            ({"text_input": [b"a"], "sampling_parameters": [json.dumps(fields).encode()]}, phrase)
            for fields, phrase in [
                ({"min_p": 0.1}, "'min_p' is not supported"),
                ({"temperature": "nan"}, "temperature"),
                ({"logit_bias": {"9999": 1}}, "token 9999"),
                ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
                ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "schema"),
                ({"response_format": {"type": "json_object", "schema": {}}}, "unknown field `schema`"),
                ({"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, "or neither"),
            ]
        ),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(served, inputs, phrase):
    arrays = {name: np.array(value, object) if isinstance(value, list) else value for name, value in inputs.items()}
    with served.tenant("ada") as pier:
        assert phrase in refusal(INVALID, pier.infer, "chat", arrays)


def references(count):
    return {
        "$ref": "#/d/0",
        "d": {str(at): {"$ref": f"#/d/{at + 1}"} for at in range(count)} | {str(count): {"const": 7}},
    }


def following(pier, schema):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    return "".join(pier.generate("chat", "Boats", response_format=wanted, max_tokens=4))


COSTLY_SCHEMAS = {
    "references": (references(2000), "too deeply"),
    "constant": ({"enum": [-(2**63)]}, "out of range"),
    "object": ({"const": {"minimum": -(2**63)}}, "out of range"),
    "property": ({"properties": {"minimum": {"const": -(2**63) + 1}}}, "out of range"),
    "range": ({"type": "integer", "minimum": -1e19, "maximum": -1e19}, "out of range"),
    "slow": ({"allOf": [{"type": "string", "pattern": f"a{at}"} for at in range(900)]}, "over 1 s|too large"),
    "pattern": ({"items": {"type": "string", "pattern": "a?" * 2049}}, "4098 characters"),
    "keys": ({"patternProperties": {"a?" * 2049: {}}}, "4098 characters"),
}


@pytest.mark.parametrize("name", COSTLY_SCHEMAS)
def test_a_schema_that_would_crash_or_stall_a_worker_costs_only_its_request(pier, name):
    schema, reason = COSTLY_SCHEMAS[name]
    restarts = pier.status()["worker_restarts"]
    assert re.search(reason, refusal(INVALID, following, pier, schema))
    assert following(pier, references(10) | {"title": name}) == "7"
    assert pier.status()["worker_restarts"] == restarts


def test_a_compiler_of_schemas_that_is_killed_while_idle_costs_no_request(served, pier):
    assert following(pier, {"const": 1}) == "1"
    compilers = served.children("engine.text.grammar_main")
    assert compilers
    for compiler in compilers:
        compiler.kill()
    wait_until(lambda: all(is_gone(each) and each.num_threads() == 1 for each in compilers))
    assert following(pier, {"const": 2}) == "2"


def test_an_ensemble_may_generate_and_embed(pier):
    made = pier.infer("both", {"prompt": np.array(["Boats"], object)})["vector"]
    assert np.linalg.norm(made, axis=1) == pytest.approx([1])


def test_smollm2_equals_generate_alone_and_among_others():
    import torch
    import transformers

    name, subjects = "HuggingFaceTB/SmolLM2-135M-Instruct", ["piers", "tides", "boats", "gulls", "ropes", "fog"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [
        [{"role": "user", "content": f"Tell me about {each}. " * (1 + 9 * at)}] for at, each in enumerate(subjects)
    ]

    def reference(chat):
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        made = model.generate(**ids, max_new_tokens=20, do_sample=False)
        return tokenizer.decode(made[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)

    def ours(chat):
        with server.client("grpc") as pier:
            return "".join(pier.generate("chat", chat, max_tokens=20, temperature=0))

    due = list(map(reference, chats))
    with Server("--model", f"chat=hf://{name}") as server, ThreadPoolExecutor(18) as threads:
        assert ours(chats[0]) == due[0]
        assert list(threads.map(ours, chats * 3)) == due * 3
