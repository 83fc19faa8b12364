// A conversation with a chat model. It is both the field for `messages` and the view of each answer.

import { growingText } from "./answers.js";
import { html } from "./dom.js";
import { labelled, textArea } from "./fields.js";

const NEAR_THE_END_PIXELS = 40;

export function chatField() {
  const transcript = html("div", { class: "chat", role: "log", "aria-label": "The chat", tabindex: 0 });
  const system = html("input", { placeholder: "the model's own" });
  const box = textArea("What is a pier?", { enterkeyhint: "send" });
  const clear = html("button", { type: "button" }, "New chat");
  const bubble = (role, ...text) => transcript.appendChild(html("div", { class: role }, ...text));

  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
  clear.addEventListener("click", () => {
    box.form.elements.stop.click();
    transcript.replaceChildren();
    box.focus();
  });

  function read() {
    if (!box.value.trim()) throw new Error("write a message first");
    const messages = [
      ...(system.value.trim() ? [{ role: "system", content: system.value }] : []),
      ...[...transcript.children].map((each) => ({ role: each.className, content: each.textContent })),
      { role: "user", content: box.value },
    ];
    return [{ name: "messages", datatype: "BYTES", shape: [1], elements: [JSON.stringify(messages)] }];
  }

  function view() {
    const [asked, answer] = [bubble("user", box.value), bubble("assistant")];
    const text = growingText(answer);
    box.value = "";
    transcript.scrollTop = transcript.scrollHeight;
    return {
      add(outputs) {
        const follows = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < NEAR_THE_END_PIXELS;
        text.add(outputs);
        this.note = text.note;
        if (follows) transcript.scrollTop = transcript.scrollHeight;
      },
      /** A message that got no answer goes back into the box, to be sent again. */
      failed() {
        if (answer.textContent || !asked.isConnected) return;
        box.value = [asked.textContent, box.value].filter(Boolean).join("\n");
        asked.remove();
        answer.remove();
      },
    };
  }

  const settings = html("div", { class: "row" }, labelled("System message", system, "grows"), clear);
  return { node: html("div", { class: "conversation" }, settings, transcript, labelled("Message", box)), read, view };
}
