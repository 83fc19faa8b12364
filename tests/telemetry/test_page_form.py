"""The page's form, in headless Chromium."""

import hashlib
import json
import re

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from playwright.sync_api import expect

from tests.support import media, onnx_models, python_models, streaming_models
from tests.support.keyed_server import key_of
from tests.support.server import Server, wait_until
from tests.telemetry.page import PHONE, choose, field, opened, outcome, run

pytestmark = pytest.mark.slow

SUCCESS = "ODLA_SUCCESS"
DIGESTS = """
def execute(self, requests):
    import hashlib
    files = pb_utils.get_input_tensor_by_name(requests[0], "file").as_numpy()
    digests = np.array([[hashlib.md5(each).hexdigest()] for each in files[:, 0]], object)
    return [pb_utils.InferenceResponse([pb_utils.Tensor("digest", digests), pb_utils.Tensor("same", files)])]
"""
FILES = """
max_batch_size: 4
input [{name: "file" data_type: TYPE_STRING dims: 1}]
output [{name: "digest" data_type: TYPE_STRING dims: 1}, {name: "same" data_type: TYPE_STRING dims: 1}]
"""


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Has MiniLM as ONNX, Python models, a model of images, and two of transformers' pipelines."""
    import transformers

    from tests.support import text_models

    folder = streaming_models.write_all(tmp_path_factory.mktemp("varied"))
    python_models.write(folder, "digests", DIGESTS, FILES)
    onnx_models.save(onnx_models.identity(shape=["batch", 3, 1, 2]), folder / "planes.onnx")
    onnx_models.save(onnx_models.identity(shape=["batch", 1, 2, 3]), folder / "pixels.onnx")
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "id2label": dict(enumerate("abcdef"))}
    transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)).save_pretrained(folder / "resnet")
    transformers.ConvNextImageProcessor().save_pretrained(folder / "resnet")
    text_models.encoder(folder / "mood", labels=3)
    without_template = text_models.decoder(folder / "writer")
    (without_template / "chat_template.jinja").unlink()
    minilm = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    with Server("--models", folder, "--model", f"minilm={minilm}") as running:
        yield running


def shown(page, position=0):
    """An output's lines."""
    return page.locator("#answer pre").nth(position).locator("div").all_inner_texts()


def numbers(page, position=0):
    return [float(each) for each in shown(page, position)[0].split(", ")]


def upload(name, contents):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": contents}


def test_it_gives_results_and_errors(browser, server):
    with opened(browser, server) as page:
        assert run(page, "op:topk") == SUCCESS
        assert numbers(page) == [9, 7]
        page.locator("#params").get_by_label("axis").fill("5")
        assert run(page) == "ODLA_INVALID_PARAM"
        expect(page.locator("#result")).to_contain_text("HTTP 400, request ")
        expect(page.locator("#answer")).to_be_empty()


def test_one_click_runs_each_op_and_ordinary_models(browser, server):
    ops = [f"op:{op['name']}" for op in server.http("GET", "/v1/ops").json() if "." not in op["name"]]
    models = ("colours", "pair", "lookup", "detector", "spin", "identity_bytes", "identity_bool", "identity_bf16")
    with opened(browser, server) as page:
        targets = [*ops, *(f"model:{name}" for name in models)]
        failed = {target: page.inner_text("#result") for target in targets if run(page, target) != SUCCESS}
    assert not failed


def test_values_are_read_as_people_write_them_and_never_repeated_in_silence(browser, server):
    with opened(browser, server) as page:

        def status_with(values, shape=None):
            page.get_by_label("Values").fill(values)
            if shape:
                page.get_by_label("Shape").fill(shape)
            return run(page)

        choose(page, "model:colours")
        assert status_with("250,150") == "error"
        expect(page.locator("#problem")).to_contain_text("rgb has 2 values, but its shape [1, 3] takes 3")
        assert status_with(".5,.2,.1") == SUCCESS

        choose(page, "model:identity_fp32")
        for shape, values, due in [
            ("3", ".5,-.25,+1.", [0.5, -0.25, 1]),
            ("(2, 2)", "[[1. 2.] [3. 4e1]]", [1, 2, 3, 40]),
            ("1x3", "1;\t\N{MINUS SIGN}2; 007,", [1, -2, 7]),
            ("[5]", "1, 2, ...", [1, 2, 1, 2, 1]),
            ("2", "inf -Infinity", [np.inf, -np.inf]),
        ]:
            assert (status_with(values, shape), numbers(page)) == (SUCCESS, due), values
        for shape, values, reason in [
            ("3", "5", "has 1 value,"),
            ("2", "1, 2, 3", "has 3 values"),
            ("2", "0,5 0,2", "has 4 values"),
            ("2", "1,,2", "missing"),
            ("3", "1 2 oops", '"oops" is not a number'),
            ("3", "1, ..., 9", '"..." is not a number'),
            ("3", "[1, 2, 3", "brackets"),
            ("2, 3", "[[1, 2], [3, 4], [5, 6]]", "nested in another way"),
            ("-1, 3", "1, 2, 3", "in place of -1"),
            ("9999, 9999", "1, ...", "sends up to"),
        ]:
            assert status_with(values, shape) != SUCCESS, values
            expect(page.locator("#problem")).to_contain_text(reason)

        for kind, values in {
            "int64": "9223372036854775807, -9223372036854775808",
            "uint64": "18446744073709551615, 0",
            "int8": "-128, 127",
            "fp16": "-65504, 0.00006103516",
            "bf16": "-1.5, NaN",
            "fp64": "0.1234567890123456, 1e+300",
            "bool": "true, false",
        }.items():
            choose(page, f"model:identity_{kind}")
            assert (status_with(values, "2"), shown(page)) == (SUCCESS, [values])


def test_inputs_that_do_not_fit_are_named_with_their_lengths(browser, varied):
    with opened(browser, varied) as page:
        assert run(page, "model:minilm") == SUCCESS
        for ids, others in (4, 8), (600, 600):
            lengths = {"input_ids": ids, "attention_mask": others, "token_type_ids": others}
            for name, length in lengths.items():
                field(page, name, "Shape").fill(f"1, {length}")
            assert run(page) == "ODLA_INVALID_PARAM"
            problem = page.inner_text("#problem")
            assert all(f"'{name}' of shape [1, {length}]" in problem for name, length in lengths.items()), problem
            assert "onnxruntime" not in problem


def test_it_outlasts_restarts(browser, model_folder):
    def serving(**models):
        flags = [f"--model={name}={model_folder / file}.onnx" for name, file in models.items()]
        return Server("--example", *flags, env={"TENSORPIER_HTTP_PORT": str(port)})

    port = 0
    with serving(mine="rows") as first, opened(browser, first) as page:
        port, state = first.ports["http"], page.locator("#state")
        choose(page, "model:mine")
        page.get_by_label("Values").fill("4, 3, 2, 1")
        first.stop()
        expect(state).to_contain_text("no answer")
        assert run(page) == "no answer"

        with serving():
            expect(page.locator("#target option:checked")).to_have_text("mine (not available)")
            assert run(page) != SUCCESS
        with serving(mine="rows"):
            expect(page.locator("#target option:checked")).to_have_text("mine")
            assert (run(page), numbers(page)) == (SUCCESS, [4, 3, 2, 1])

        expect(state).to_contain_text("no answer")
        choose(page, "model:colours")
        expect(page.locator("#status")).to_have_text("no answer")
        with serving(mine="rows"):
            expect(field(page, "rgb", "Values")).to_be_visible()
            assert run(page) == SUCCESS
            choose(page, "model:mine")
        with serving(mine="pair"):
            assert run(page) == "ODLA_INVALID_PARAM"
            expect(field(page, "b", "Values")).to_be_visible()
            assert run(page) == SUCCESS


def test_by_keyboard_a_run_shows_progress_keeps_the_focus_and_can_be_stopped(browser, server):
    def running():
        return sum(caller["running"] for caller in server.http("GET", "/v1/overview").json()["callers"])

    with opened(browser, server) as page:
        choose(page, "model:spin")
        values = page.get_by_label("Values")
        values.press("Enter")
        assert outcome(page) == SUCCESS
        expect(values).to_be_focused()

        values.fill(str(onnx_models.ENDLESS))
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#status")).to_have_text("running")
        expect(page.locator("#details")).to_have_text(re.compile(r"^[\d.]+ s$"))
        expect(page.locator("#run")).to_be_focused()
        page.keyboard.press("Enter")  # which starts no second run
        wait_until(lambda: running() == 1)
        assert server.status()["queued"] == 0
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert outcome(page) == "stopped"
        expect(page.locator("#run")).to_be_focused()
        wait_until(lambda: running() == 0)


def test_on_a_phone_the_answer_comes_into_view(browser, server):
    with opened(browser, server, **PHONE) as page:
        choose(page, "op:attention")
        first = page.get_by_label("Values").first
        first.evaluate("box => box.scrollIntoView({block: 'end'})")
        expect(page.locator("#run")).not_to_be_in_viewport()
        first.press("Enter")
        assert outcome(page) == SUCCESS
        for part in "#status", "#answer pre >> nth=0":
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]


def test_bytes_are_texts_or_files(browser, varied):
    texts, files = ['Zoë said "a, b"', "<b id=bold>"], [media.image_file(media.photo(), "PNG"), b"\xff\0"]
    with opened(browser, varied) as page:
        choose(page, "model:digests")
        page.get_by_label("Texts").fill("\n".join(texts) + "\n")
        assert (run(page), shown(page, 1)) == (SUCCESS, texts)
        page.get_by_label("Or files").set_input_files([upload(f"file {at}", each) for at, each in enumerate(files)])
        assert (run(page), shown(page)) == (SUCCESS, [hashlib.md5(each).hexdigest() for each in files])
        expect(page.locator("#answer canvas:visible")).to_have_count(1)
        page.get_by_role("button", name="Remove").click()
        assert (run(page), shown(page, 1)) == (SUCCESS, texts)


def test_a_picture_becomes_a_tensor(browser, varied):
    pixels = np.uint8([[[1, 1, 1], [255, 0, 51], [0, 102, 204], [2, 2, 2]]])
    middle, picture = pixels[0, 1:3], upload("four.png", media.image_file(Image.fromarray(pixels), "PNG"))
    with opened(browser, varied) as page:
        choose(page, "model:planes")
        page.get_by_label("Or a picture").set_input_files(picture)
        assert run(page) == SUCCESS
        normalised = (middle / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        assert numbers(page) == pytest.approx(normalised.T.ravel(), abs=1e-5)

        choose(page, "model:pixels")
        page.get_by_label("Or a picture").set_input_files(picture)
        page.get_by_label("scaled to").select_option("0 to 255")
        assert (run(page), numbers(page)) == (SUCCESS, middle.ravel().tolist())
        page.get_by_label("Or a picture").set_input_files(upload("notes.txt", b"no picture"))
        assert run(page) == "error"
        expect(page.locator("#problem")).to_contain_text("notes.txt is not a picture")


def test_decoupled_and_stateful_models_run(browser, varied):
    with opened(browser, varied) as page:
        choose(page, "model:count")
        field(page, "count", "Values").fill("25")
        assert run(page) == SUCCESS
        expect(page.locator("#answer")).to_contain_text("after 5 earlier responses")
        assert numbers(page, -2) == [24]

        field(page, "count", "Values").fill("-1")  # which never ends, and comes faster than the page reads
        page.click("#run")
        expect(page.locator("#answer")).to_contain_text("earlier responses")
        expect(page.locator("#figures")).to_contain_text("1 running")
        page.click("#stop")
        assert outcome(page) == "stopped"
        expect(page.locator("#figures")).to_contain_text("0 running")

        assert run(page, "model:history") == SUCCESS


def test_a_classifier_takes_a_picture_or_a_text(browser, varied):
    photo = media.image_file(media.photo(), "JPEG")
    with opened(browser, varied) as page, varied.client("http") as pier:
        assert run(page, "model:resnet") == "error"
        expect(page.locator("#problem")).to_have_text("image needs a file")
        page.get_by_label("From files").set_input_files(upload("photo.jpg", photo))
        page.get_by_label("top_k").fill("2")
        assert run(page) == SUCCESS
        due = json.loads(pier.infer("resnet", {"image": np.array([photo], object)})["result"][0])
        expect(page.locator("#answer td:first-child")).to_have_text([each["label"] for each in due[:2]])
        expect(page.locator("#inputs canvas")).to_be_visible()

        choose(page, "model:mood")
        page.get_by_label("Texts").fill("A fine day")
        (label,) = pier.infer("mood", {"text_input": np.array([b"A fine day"], object)})["label"]
        assert (run(page), shown(page, 1)) == (SUCCESS, [label.decode()])


def test_a_model_without_a_chat_template_completes_a_text(browser, varied):
    with opened(browser, varied) as page, varied.client("http") as pier:
        choose(page, "model:writer")
        for label, text in {"Text": "The pier", "max_tokens": "9", "temperature": ".0"}.items():
            page.get_by_label(label, exact=True).fill(text)
        assert run(page) == SUCCESS
        due = "".join(pier.generate("writer", "The pier", max_tokens=9, temperature=0))
        assert page.text_content("#answer") == f"The pier{due}"


def test_embedders_and_rerankers_take_texts(browser, text_server):
    texts = ["Boats", "Grüße aus Köln, 你好 🌊", "The pier reaches far"]
    with opened(browser, text_server, key_of("searcher")) as page, text_server.tenant("searcher") as pier:
        choose(page, "model:embedder")
        page.get_by_label("Texts").fill(texts[1])
        assert run(page) == SUCCESS
        assert numbers(page) == pytest.approx(pier.embed("embedder", texts[1:2])[0][:60], abs=1e-5)

        choose(page, "model:ranker")
        field(page, "query", "Text").fill("Where?")
        field(page, "documents", "Texts").fill("\n".join(texts))
        assert run(page) == SUCCESS
        best_first = np.argsort(-pier.rerank("ranker", "Where?", texts))
        expect(page.locator("#answer td:first-child")).to_have_text([texts[at] for at in best_first])


def test_a_chat_streams_and_remembers(browser, text_server):
    with opened(browser, text_server, key_of("ada"), **PHONE) as page, text_server.tenant("ada") as pier:
        choose(page, "model:chat")
        message, said = page.get_by_label("Message", exact=True), page.locator(".chat > *")
        page.get_by_label("System message").fill("Be brief")
        page.get_by_label("temperature").fill("0")
        page.get_by_label("max_tokens").fill("8")
        chat = [{"role": "system", "content": "Be brief"}]
        for question in "Which way?", "<b id=bold>And then?":
            message.fill(question)
            message.press("Enter")
            assert outcome(page) == SUCCESS
            chat.append({"role": "user", "content": question})
            answer = "".join(pier.generate("chat", chat, max_tokens=8, temperature=0))
            chat.append({"role": "assistant", "content": answer})
            assert said.all_text_contents() == [each["content"] for each in chat[1:]]
        expect(page.locator("#details")).to_contain_text("8 tokens, cut at max_tokens")
        expect(message).to_be_focused()

        page.get_by_label("max_tokens").fill("0")
        message.fill("Go on")
        assert run(page) == "ODLA_INVALID_PARAM"
        expect(message).to_have_value("Go on")
        expect(said).to_have_count(4)

        page.get_by_role("button", name="New chat").click()
        page.get_by_label("max_tokens").fill("29000")
        cancelled = text_server.cancellations()
        message.press("Enter")
        expect(said.nth(1)).to_contain_text(re.compile(r"[^\0]{400}"))
        for part in said.nth(1), page.locator("#stop"):
            expect(part).to_be_in_viewport()
        page.click("#stop")
        assert outcome(page) == "stopped"
        text_server.wait_for_cancellation(cancelled)
