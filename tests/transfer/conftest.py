from tests.servers.fixtures import hub, isolated, local, original, running_s3, s3, url, web  # noqa: F401
