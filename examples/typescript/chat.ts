// Streams a chat, and reads a typed error.
//
//     cd examples/typescript && npm install && npm run generate && npx tsx chat.ts localhost:50051

import { Code, ConnectError, createClient } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { BadRequestSchema } from "./gen/google/rpc/error_details_pb.js";
import { ChatService } from "./gen/tokenwire/v1/chat_pb.js";

const chat = createClient(ChatService, createGrpcTransport({ baseUrl: `http://${process.argv[2]}` }));

const stream = chat.chatStream({
  messages: [{ role: "user", content: "Why is the sky blue?" }],
  sampling: { maxTokens: 40 },
});
for await (const chunk of stream) process.stdout.write(chunk.text);

await chat.chat({}).catch((failure) => {
  const error = ConnectError.from(failure);
  const [bad] = error.findDetails(BadRequestSchema);
  console.log(`\n${Code[error.code]}: ${bad.fieldViolations[0].field}`);
});
