from google.genai import Client
from google.oauth2.credentials import Credentials

from ..workloads import KEY
from . import gemini_sdk


class Runner(gemini_sdk.Runner):
    def connect(self, http_options):
        return Client(
            vertexai=True,
            project="shop",
            location="global",
            credentials=Credentials(KEY),
            http_options=http_options,
        )
