"""AWS credentials as botocore finds them, and its Signature Version 4."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ..._base.checks import needs_extra
from .._errors import ProviderError
from .._http.sign_in import FromLibrary, Signed, failed

if TYPE_CHECKING:
    from botocore.credentials import Credentials, ReadOnlyCredentials

NO_REGION = "pass region=, set AWS_REGION, or give the AWS profile a region"


def profile_region() -> str | None:
    with needs_extra("bedrock"):
        from botocore.exceptions import BotoCoreError
        from botocore.session import get_session
    try:
        region: str | None = get_session().get_config_variable("region")
    except BotoCoreError as error:
        raise ValueError(f"Cannot read the AWS configuration: {error}") from None
    return region


class AwsSignIn(FromLibrary["ReadOnlyCredentials"]):
    loggers = ("botocore.auth", "botocore.endpoint", "botocore.parsers", "botocore.utils")

    def __init__(self, region: str | None) -> None:
        self._region = region
        self._source: Credentials | None = None

    def renew(self) -> ReadOnlyCredentials:
        with needs_extra("bedrock"):
            from botocore import exceptions
            from botocore.session import get_session
        self._current = None  # the source is fresh again a moment before its new keys are kept
        try:
            if (source := self._source) is None:
                session = get_session()
                self._region = self._region or session.get_config_variable("region")
                if not session.get_config_variable("region"):
                    session.set_config_variable("region", self._region)  # for STS
                source = self._source = session.get_credentials()
            if source and self._region:
                return source.get_frozen_credentials()
        except Exception as error:
            self._source = None
            is_outage = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
            failure = failed(str(error), is_outage=is_outage)
        else:
            self._source = None
            failure = failed(
                f"no AWS region: {NO_REGION}"
                if source
                else "no AWS credentials: set AWS_PROFILE, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_BEARER_TOKEN_BEDROCK, or pass api_key="
            )
        raise failure

    def is_fresh(self, credentials: ReadOnlyCredentials) -> bool:
        source = self._source
        return source is not None and not (hasattr(source, "refresh_needed") and source.refresh_needed())

    async def sign(self, url: str, headers: Mapping[str, str], body: Sequence[bytes]) -> Signed:
        keys = await self.current()
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        digest, now = hashlib.sha256(), time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        for piece in body:
            digest.update(piece)
        signed = {name: value for name, value in headers.items() if name.startswith(("x-amz", "host"))}
        signed |= {
            "content-type": "application/json",
            "x-amz-content-sha256": digest.hexdigest(),
            "x-amz-date": now,
        }
        if keys.token:
            signed["x-amz-security-token"] = keys.token
        request = AWSRequest("POST", url, signed)
        request.context["timestamp"] = now
        # The steps of `add_auth`, which would log the session token.
        signer = SigV4Auth(keys, "bedrock", self._region or "")
        signature = signer.signature(
            signer.string_to_sign(request, signer.canonical_request(request)), request
        )
        signed["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={signer.scope(request)}, "
            f"SignedHeaders={';'.join(sorted({'host', *signed}))}, Signature={signature}"
        )
        return signed, [each for each in (keys.token, keys.access_key, keys.secret_key, signature) if each]

    def refused(self, error: ProviderError, secrets: Sequence[str]) -> bool:
        """Credentials in a file have no expiry that botocore knows of, and a tool may have written new ones."""
        if "security token" not in error.message:
            return False
        if self._current and self._current.access_key in secrets:
            self._source = self._current = None
        return "expired" in error.message
