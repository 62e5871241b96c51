"""The S3 server and the credentials that boto3 would use, as options for obstore, which reads no AWS config files."""

import ipaddress
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from replaystore._extras import require
from replaystore.errors import AccessDeniedError, InvalidValueError


@contextmanager
def _session() -> Iterator[Any]:
    errors = require("botocore.exceptions", "remote")
    try:
        yield require("botocore.session", "remote").Session()
    except (errors.BotoCoreError, errors.ClientError) as error:
        raise AccessDeniedError(
            f"The AWS profile cannot be used ({type(error).__name__}). "
            "Check AWS_PROFILE and the files in ~/.aws, or log in again."
        ) from None


def server_options(bucket: str) -> dict[str, Any]:
    """The endpoint and the region, where they are configured. This makes no request."""
    options: dict[str, Any] = {}
    with _session() as session:
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
        endpoint = _endpoint(session, region)
        s3_section = session.get_scoped_config().get("s3")
    if region:
        options["region"] = region
    is_virtual = isinstance(s3_section, dict) and s3_section.get("addressing_style") == "virtual"
    if endpoint and is_virtual and not _is_ip_address(urlsplit(endpoint).hostname or ""):
        parts = urlsplit(endpoint)
        endpoint = parts._replace(netloc=f"{bucket}.{parts.netloc}").geturl()
        options["virtual_hosted_style_request"] = True
    if endpoint:
        options["endpoint"] = endpoint
    if os.environ.get("AWS_ENDPOINT_URL_S3") not in (None, "", endpoint):  # in obstore, it overrides any option
        raise InvalidValueError(
            "AWS_ENDPOINT_URL_S3 cannot be used together with ignore_configured_endpoint_urls or addressing_style = "
            "virtual. Unset it; AWS_ENDPOINT_URL works with both."
        )
    return options


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _has_own_domain(session: Any, region: str | None) -> bool:
    """Whether the region is outside amazonaws.com, as in China. obstore knows only that domain."""
    with suppress(require("botocore.exceptions", "remote").UnknownRegionError):
        return bool(region) and session.get_partition_for_region(region) not in ("aws", "aws-us-gov")
    return False


def _endpoint(session: Any, region: str | None) -> str | None:
    """The endpoint's URL, or None for Amazon's usual endpoint in the region."""
    ignores_configured = session.get_config_variable("ignore_configured_endpoint_urls")
    if not ignores_configured and (configured := _configured_endpoint(session)):
        return configured
    is_variant = any(map(session.get_config_variable, ("use_fips_endpoint", "use_dualstack_endpoint")))
    if not (ignores_configured or is_variant or _has_own_domain(session, region)):
        return None
    unsigned = require("botocore", "remote").UNSIGNED
    config = require("botocore.config", "remote").Config(signature_version=unsigned, defaults_mode="legacy")
    return str(session.create_client("s3", region or "us-east-1", config=config).meta.endpoint_url)


def _configured_endpoint(session: Any) -> str | None:
    """The endpoint that the user has set, looked up in botocore's order. AWS_ENDPOINT is obstore's own variable."""
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if os.environ.get(name):
            return os.environ[name]
    profile = session.get_scoped_config()
    s3_service: Any = {}
    if "services" in profile:
        services = session.full_config.get("services", {}).get(profile["services"])
        s3_service = services.get("s3", {}) if services else None
        if not isinstance(s3_service, dict):
            raise InvalidValueError(
                f"The AWS profile names the section [services {profile['services']}], which the config file lacks, "
                "or in which the settings under `s3 =` are not indented."
            )
    endpoint: str | None = s3_service.get("endpoint_url") or profile.get("endpoint_url")
    return endpoint


def credential_options() -> dict[str, Any]:
    """obstore's options for credentials. If there are no credentials anywhere, requests are unsigned."""
    is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    if is_anonymous or os.environ.get("AWS_ACCESS_KEY_ID"):  # obstore reads these itself
        return {}
    with _session() as session:
        credentials = session.get_credentials()
        if credentials is None:
            return {"skip_signature": True}
        credentials.get_frozen_credentials()  # raises if the login has expired
    provider = require("obstore.auth.boto3", "remote").Boto3CredentialProvider
    return {"credential_provider": provider(session, ttl=timedelta(minutes=10))}
