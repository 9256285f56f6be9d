// The AI SDK's chat client, which useChat wraps, told what to do line by line: node ai_sdk_client.mjs PACKAGE URL
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const ai = await import(pathToFileURL(`${process.argv[2]}/dist/index.js`));

class State {
  status = "ready";
  messages = [];
  pushMessage = (message) => (this.messages = [...this.messages, structuredClone(message)]);
  popMessage = () => (this.messages = this.messages.slice(0, -1));
  replaceMessage = (index, message) => (this.messages = this.messages.with(index, structuredClone(message)));
  snapshot = (thing) => structuredClone(thing);
}

const [api, headers] = [process.argv[3], { "x-user": "ada" }];
const seen = { requests: 0, calls: [], data: [] };
const chat = new (class extends ai.AbstractChat {})({
  id: "c",
  state: new State(),
  transport: new ai.DefaultChatTransport({ api, headers, fetch: (...args) => (seen.requests++, fetch(...args)) }),
  sendAutomaticallyWhen: (all) =>
    ai.lastAssistantMessageIsCompleteWithToolCalls(all) || ai.lastAssistantMessageIsCompleteWithApprovalResponses(all),
  onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
    seen.calls.push(toolName);
    chat.addToolOutput({ tool: toolName, toolCallId, output: "Ulm" });
  },
  onData: (part) => seen.data.push(structuredClone(part)),
});

const tick = () => new Promise((resolve) => setTimeout(resolve, 10));
const isBusy = () => ["submitted", "streaming"].includes(chat.status);
chat.load = async () => {
  chat.messages = await ai.validateUIMessages({ messages: await (await fetch(`${api}/c/messages`, { headers })).json() });
};
chat.wait = () => {};

for await (const line of createInterface({ input: process.stdin })) {
  const { method, argument, until } = JSON.parse(line);
  const done = chat[method](argument ?? undefined);
  if (until) while (!JSON.stringify(chat.messages).includes(until)) await tick();
  else {
    await done;
    do await tick();
    while (isBusy());
  }
  console.log(JSON.stringify({ messages: chat.messages, error: chat.error?.message, ...seen }));
}
