// Calls the example model through the Open Inference Protocol, and an op through tensorpier's own service.
//
//   npm ci && node main.mjs localhost:8001
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const protos = loadSync(["inference/inference.proto", "tensorpier/v1/accelerator.proto"], {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
});
const { inference, tensorpier } = grpc.loadPackageDefinition(protos);
const models = new inference.GRPCInferenceService(process.argv[2], grpc.credentials.createInsecure());
const accelerator = new tensorpier.v1.Accelerator(process.argv[2], grpc.credentials.createInsecure());

const metadata = new grpc.Metadata();
if (process.env.TENSORPIER_KEY) metadata.set("authorization", `Bearer ${process.env.TENSORPIER_KEY}`);

const call = (client, method, request) =>
  new Promise((resolve, reject) => {
    const options = { deadline: Date.now() + 60_000 };
    client[method](request, metadata, options, (error, reply) => (error ? reject(error) : resolve(reply)));
  });

const colours = await call(models, "ModelInfer", {
  modelName: "colours",
  inputs: [{ name: "rgb", datatype: "FP32", shape: [1, 3], contents: { fp32Contents: [250, 150, 20] } }],
  outputs: [{ name: "name" }],
});
console.log(colours.rawOutputContents[0].toString("utf8", 4)); // a string follows its 4-byte length

const scores = Buffer.from(Float32Array.of(0.1, 0.9, 0.3).buffer);
const top = await call(accelerator, "RunOp", {
  op: "topk",
  inputs: [{ datatype: "FP32", shape: [3], data: scores }],
  paramsJson: JSON.stringify({ k: 2 }),
});
// The copy is needed, as a reply's bytes may not be aligned.
const indices = new Int32Array(Uint8Array.from(top.outputs[1].data).buffer);
console.log(`[${indices.join(" ")}]`);

await call(accelerator, "RunOp", { op: "topk" }).catch((error) => {
  console.log(`[${error.metadata.get("odla-status")}]`, error.details);
});
