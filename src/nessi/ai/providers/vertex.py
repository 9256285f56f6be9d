import os
import re
from typing import Unpack

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host

_ADDRESSES = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}


def vertex(
    model: str, *, project: str | None = None, location: str | None = None, **options: Unpack[ProviderOptions]
) -> HttpProvider:
    """Gemini or Claude on Google Cloud's Vertex AI. `base_url` is the bare host.

    It signs in with `api_key`, which is an access token or a Google API key, or else as google-auth does.
    """
    from ._google import GoogleSignIn
    from ._vertex import Claude, Gemini

    is_claude = "claude" in model.lower()
    if named := re.fullmatch("projects/([^/]+)/locations/([^/]+)/(.+)", model):
        project, location = named[1], named[2]
    projects, locations = ["GOOGLE_CLOUD_PROJECT"], ["GOOGLE_CLOUD_LOCATION"]
    if is_claude:
        projects, locations = ["ANTHROPIC_VERTEX_PROJECT_ID", *projects], ["CLOUD_ML_REGION", *locations]
    location = location or next(filter(None, map(os.getenv, locations)), "global")
    if not re.fullmatch("[a-z0-9-]+", location):
        raise ValueError(f'location must be a name such as "global" or "europe-west4", not {location!r}.')
    host = Host(
        "vertex",
        f"https://{_ADDRESSES.get(location, f'{location}-aiplatform')}.googleapis.com",
        url_variable="ANTHROPIC_VERTEX_BASE_URL" if is_claude else "GOOGLE_VERTEX_BASE_URL",
        sign_in=GoogleSignIn(),
    )
    provider = (Claude if is_claude else Gemini)(model, host, **options)
    provider.project = project or next(filter(None, map(os.getenv, projects)), None)
    provider.location = location
    return provider
