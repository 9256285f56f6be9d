"""botocore, which boto3 wraps. It has no async client, so it is called in place, which spares it a thread."""

import os

from botocore.session import get_session

from ..workloads import KEY, PROMPT, SYSTEM_PROMPT, declaration


def _blocks(old):
    yield "user", {"text": old.question}
    yield "assistant", {"toolUse": {"toolUseId": old.call_id, "name": old.tool, "input": old.args}}
    yield "user", {"toolResult": {"toolUseId": old.call_id, "content": [{"text": old.result}]}}
    yield "assistant", {"text": old.answer}


class Runner:
    def __init__(self, setup):
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        self.client = get_session().create_client(
            "bedrock-runtime",
            "us-east-1",
            endpoint_url=setup.url,
            aws_access_key_id=KEY,
            aws_secret_access_key=KEY,
        )
        specs = [declaration(tool, "inputSchema") for tool in setup.tools]
        tools = [{"toolSpec": spec | {"inputSchema": {"json": spec["inputSchema"]}}} for spec in specs]
        self.options = {
            "modelId": setup.model,
            "system": [{"text": SYSTEM_PROMPT}],
            "toolConfig": {"tools": tools},
        }

    def prepare(self, history):
        messages = [{"role": role, "content": [block]} for old in history for role, block in _blocks(old)]
        return [*messages, {"role": "user", "content": [{"text": PROMPT}]}]

    async def run(self, messages, on_text):
        for event in self.client.converse_stream(messages=messages, **self.options)["stream"]:
            if "contentBlockDelta" in event:
                on_text(event["contentBlockDelta"]["delta"]["text"])
