import os
import re
from typing import Unpack

from .._http.provider import HttpProvider, ProviderOptions
from .._http.service import Host

_URL_VARIABLES = ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL")
_DOMAINS = {"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"}


def bedrock(model: str, *, region: str | None = None, **options: Unpack[ProviderOptions]) -> HttpProvider:
    """Amazon Bedrock, over Converse. `model` is a model's or an inference profile's id, or an ARN.

    It signs in with a Bedrock API key (`api_key` or AWS_BEARER_TOKEN_BEDROCK), or else as botocore does.
    """
    from .._protocols.converse import Converse
    from ._aws import NO_REGION, AwsSignIn, profile_region

    variable = next(filter(os.getenv, _URL_VARIABLES), None)
    url = options.get("base_url") or os.getenv(variable or "")
    named = re.search(
        r"(?:^arn:[^:]+:bedrock:|bedrock-runtime(?:-fips)?\.)([a-z]+-[a-z-]+\d)", f"{model} {url}"
    )
    region = region or (named and named[1]) or os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    if not url and not (region := region or profile_region()):
        raise ValueError(f"bedrock needs a region: {NO_REGION}.")
    if region and not re.fullmatch("[a-z0-9-]+", region):
        raise ValueError(f'region must be a name such as "us-east-1", not {region!r}.')
    fips = "-fips" if os.getenv("AWS_USE_FIPS_ENDPOINT", "").lower() == "true" else ""
    domain = _DOMAINS.get((region or "").partition("-")[0], "amazonaws.com")
    host = Host(
        "bedrock",
        f"https://bedrock-runtime{fips}.{region}.{domain}",
        ("AWS_BEARER_TOKEN_BEDROCK",),
        variable,
        sign_in=AwsSignIn(region),
    )
    return Converse(model, host, **options)
