"""Every TLS client trusts an authority without optional extensions, and still verifies."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.servers import HOST, ftp_server, smtp_server, web_server

PEM = serialization.Encoding.PEM


def create_minimal_authority(directory, address=HOST, valid_days=1):
    """Return an `Authority` whose certificates have no key usage and no key identifiers."""
    authority_key = ec.generate_private_key(ec.SECP256R1())
    server_key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.now(UTC)

    def issue_certificate(subject, key, extension, days):
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=Corporate CA"),
            subject_name=x509.Name.from_rfc4514_string(subject),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=9),
            not_valid_after=now + timedelta(days=days),
        ).add_extension(extension, critical=False)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(PEM)

    ca_file = directory / "ca.pem"
    constraints = x509.BasicConstraints(ca=True, path_length=None)
    ca_file.write_bytes(issue_certificate("CN=Corporate CA", authority_key, constraints, 1))
    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(address))])
    private_key = server_key.private_bytes(
        PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    server_file = directory / "server.pem"
    server_file.write_bytes(private_key + issue_certificate("CN=s", server_key, names, valid_days))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(server_file)
    return SimpleNamespace(ca_file=ca_file, server_file=server_file, context=context)


async def test_minimal_authority_is_trusted_by_every_client(project_directory, root, tmp_path):
    authority = create_minimal_authority(tmp_path)
    trust = {"ca_file": authority.ca_file}
    async with web_server(authority=authority) as site:
        await project_directory.run_task("http", {}, server={"url": site.url, **trust})
    async with smtp_server("starttls", authority) as mailbox:
        mail = {"from": "a@example.com", "to": "b@example.com", "subject": "s"}
        server = {"url": f"smtp://{HOST}:{mailbox.port}", **trust}
        await project_directory.run_task("mail", mail, server=server)
    async with ftp_server(root, "starttls", authority) as server:
        task = {"download": "in/a.csv", "to": "a.csv"}
        await project_directory.run_task("transfer", task, server=server)
    assert len(site.requests) == len(mailbox.messages) == 1
    assert project_directory.read("a.csv") == "a"


@pytest.mark.parametrize(
    ("options", "hint"), [({"address": "127.0.0.2"}, "host name"), ({"valid_days": -1}, "renewed")]
)
async def test_invalid_certificate_error_has_specific_hint(
    project_directory, tmp_path, options, hint
):
    authority = create_minimal_authority(tmp_path, **options)
    async with web_server(authority=authority) as site:
        server = {"url": site.url, "ca_file": authority.ca_file}
        message = await project_directory.expect_task_failure("http", {}, server=server)
    assert hint in message
    assert "ca_file" not in message
