from google.genai import Client, types

from ..workloads import KEY, PROMPT, SYSTEM_PROMPT, declaration


def _parts(old):
    yield "user", {"text": old.question}
    yield "model", {"function_call": {"name": old.tool, "args": old.args}}
    yield "user", {"function_response": {"name": old.tool, "response": {"output": old.result}}}
    yield "model", {"text": old.answer}


class Runner:
    def __init__(self, setup):
        self.client = self.connect({"base_url": setup.url})
        declarations = [declaration(tool, "parameters_json_schema") for tool in setup.tools]
        config = types.GenerateContentConfig(
            system_instruction=SYSTEM_PROMPT,
            tools=[types.Tool(function_declarations=declarations)],
            automatic_function_calling={"disable": True},
        )
        self.options = {"model": setup.model, "config": config}

    def connect(self, http_options):
        return Client(api_key=KEY, vertexai=False, http_options=http_options)

    def prepare(self, history):
        parts = [*(each for old in history for each in _parts(old)), ("user", {"text": PROMPT})]
        return [types.Content(role=role, parts=[part]) for role, part in parts]

    async def run(self, contents, on_text):
        async for chunk in await self.client.aio.models.generate_content_stream(
            contents=contents, **self.options
        ):
            on_text(chunk.candidates[0].content.parts[0].text)  # `chunk.text` costs more
