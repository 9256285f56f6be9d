// The official client, told what to do line by line: node ag_ui_client.cjs PACKAGE URL
const { HttpAgent } = require(process.argv[2]);

async function main() {
  const agent = new HttpAgent({ url: process.argv[3], threadId: "c", headers: { "x-user": "ada" } });
  const warnings = [];
  console.warn = (...words) => warnings.push(words.join(" "));
  for await (const line of require("node:readline").createInterface({ input: process.stdin })) {
    const { add = [], keep, ...parameters } = JSON.parse(line);
    const events = [];
    agent.setMessages(agent.messages.slice(0, keep));
    agent.addMessages(add);
    const error = await agent.runAgent(parameters, { onEvent: ({ event }) => void events.push(event) }).then(() => null, String);
    console.log(JSON.stringify({ events, error, warnings, messages: agent.messages }));
  }
}

main();
