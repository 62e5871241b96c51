"""The S3 endpoint and region are those of boto3. Only the last test makes requests, to a loopback server."""

import boto3
import pytest

import replaystore as rs
from replaystore import errors
from replaystore.storage.sources.remote import aws
from replaystore.storage.sources.remote.bucket import Bucket

PROFILE = "[default]\nregion = eu-north-1\nendpoint_url = http://127.0.0.1:1\n"
SERVICES = "services = lab\n[services lab]\ns3 =\n  endpoint_url = http://127.0.0.1:2\n"


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(text, **variables):
        (tmp_path / "aws-config").write_text(text)
        for name, value in ({"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"} | variables).items():
            monkeypatch.setenv(name, value)

    return write


def settings():
    with Bucket("s3://lab/walk")._client("", "read") as store:
        return store.config


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        (PROFILE, {}),
        (PROFILE + SERVICES, {}),
        (PROFILE + SERVICES.replace("s3 =", "sts ="), {}),
        (PROFILE.replace("default", "profile lab") + SERVICES, {"AWS_PROFILE": "lab"}),
        (PROFILE + SERVICES, {"AWS_ENDPOINT_URL": "http://127.0.0.1:3", "AWS_DEFAULT_REGION": "us-west-2"}),
        (PROFILE, {"AWS_ENDPOINT_URL": "http://127.0.0.1:3", "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:4"}),
        (PROFILE, {"AWS_ENDPOINT_URL_STS": "http://127.0.0.1:5"}),
        (PROFILE + "ignore_configured_endpoint_urls = true\n", {"AWS_ENDPOINT_URL": "http://127.0.0.1:4"}),
        ("[default]\nregion = us-west-2\nuse_fips_endpoint = true\n", {}),
        ("[default]\nregion = cn-north-1\n", {}),
        (PROFILE + "s3 =\n  addressing_style = virtual\n", {}),  # an IP address cannot have a bucket before it
    ],
)
def test_the_endpoint_and_region_are_boto3s(configure, text, variables):
    configure(text, **variables)
    expected, found = boto3.Session().client("s3").meta, settings()
    assert {value for name, value in found.items() if "endpoint" in name} == {expected.endpoint_url}
    assert found["region"] == expected.region_name


def test_virtual_addressing_puts_the_bucket_in_the_host(configure):
    configure("[default]\nendpoint_url = https://s3.invalid\ns3 =\n  addressing_style = virtual\n")
    signed = boto3.Session().client("s3").generate_presigned_url("get_object", {"Bucket": "lab", "Key": "walk"})
    assert signed.startswith(settings()["endpoint"] + "/walk?")


@pytest.mark.parametrize("variables", [{"AWS_ACCESS_KEY_ID": ""}, {"AWS_SKIP_SIGNATURE": "false"}])
def test_a_variable_that_is_off_does_not_hide_the_profiles_keys(tmp_path, monkeypatch, variables):
    (tmp_path / "aws-credentials").write_text("[default]\naws_access_key_id = mine\naws_secret_access_key = secret\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert aws.credential_options()["credential_provider"]()["access_key_id"] == "mine"


def test_a_missing_services_section_is_refused(configure):
    configure(PROFILE + "services = absent\n")
    with pytest.raises(errors.InvalidValueError, match="services absent"):
        settings()


def test_a_variable_that_obstore_cannot_ignore_is_refused(configure):
    configure(PROFILE + "ignore_configured_endpoint_urls = true\n", AWS_ENDPOINT_URL_S3="http://127.0.0.1:4")
    with pytest.raises(errors.InvalidValueError, match="AWS_ENDPOINT_URL_S3 cannot"):
        settings()


def test_two_servers_do_not_share_a_cache(configure):
    configure(PROFILE)
    first = Bucket("s3://lab/walk").identity
    configure(PROFILE + SERVICES)
    assert Bucket("s3://lab/walk").identity != first


def test_requests_reach_the_endpoint_of_the_config_file(s3, local, tmp_path, monkeypatch):
    for name in s3.environment:
        if "ENDPOINT" in name or "REGION" in name:
            monkeypatch.delenv(name)
    (tmp_path / "aws-config").write_text(PROFILE + SERVICES.replace("http://127.0.0.1:2", s3.url))
    assert settings()["endpoint"] == s3.url  # before any request is made
    local[:1].save(s3.address)
    assert rs.open(s3.address).fingerprint == local[:1].fingerprint
    assert all("eu-north-1" in request.headers["authorization"] for request in s3.log)
