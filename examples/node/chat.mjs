// Tokenizes a text and streams a chat, with nothing but the protos.
//
//     npm install --prefix examples/node && node examples/node/chat.mjs [HOST:PORT]

import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const definition = protoLoader.loadSync(
  ["tokenwire/v1/chat.proto", "tokenwire/v1/tokenizer.proto"],
  { includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))], enums: String },
);
const { ChatService, TokenizerService } = grpc.loadPackageDefinition(definition).tokenwire.v1;
const connection = [process.argv[2] ?? "localhost:50051", grpc.credentials.createInsecure()];
const tokenizer = new TokenizerService(...connection);
const chat = new ChatService(...connection);

const tokenize = promisify(tokenizer.tokenize.bind(tokenizer));
const { results } = await tokenize({ texts: ["Hello, world!"] });
console.log(results[0].tokenIds.join(" "));

const stream = chat.chatStream({
  messages: [{ role: "user", content: "Why is the sky blue?" }],
  sampling: { temperature: 0, maxTokens: 40 },
});
for await (const chunk of stream) {
  process.stdout.write(chunk.text ?? "");
  if (chunk.usage) console.log(`\n${chunk.finishReason}, ${chunk.usage.completionTokens} tokens`);
}
