from anthropic import AsyncAnthropicVertex

from ..workloads import KEY
from . import anthropic_sdk


class Runner(anthropic_sdk.Runner):
    def connect(self, url):
        return AsyncAnthropicVertex(
            base_url=f"{url}/v1", project_id="shop", region="global", access_token=KEY
        )
