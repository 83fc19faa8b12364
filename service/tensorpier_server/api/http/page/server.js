// Calls to the server. Paths are relative, so that the page also works under a gateway's prefix.

const KEY = "tensorpier-key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const useKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

export class Refusal extends Error {
  constructor(response, body) {
    super(body.error ?? response.statusText);
    this.code = response.status;
    this.status = body.odla_status ?? `HTTP ${response.status}`;
    this.requestId = response.headers.get("x-request-id");
  }
}

/** 64-bit integers keep their digits. */
export const parse = (text) =>
  JSON.parse(text, (_, value, written) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER && JSON.rawJSON
      ? JSON.rawJSON(written.source)
      : value,
  );

export async function call(path, { body, signal } = {}) {
  const headers = { "tensorpier-client": "the page" };
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem(KEY)}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), cache: "no-store", signal });
  if (!response.ok) throw new Refusal(response, await response.json().catch(() => ({})));
  return body ? parse(await response.text()) : response.json();
}
