"""What a daemon refuses to start with, and what `momentumd certs` makes."""

import datetime
import stat

import pytest
from cryptography import x509

import momentumd as md
from momentumd_server.cli.flags import ServeFlags
from tests.support import refused
from tests.support.daemons import assert_bad_configuration, cli

BEYOND_LOOPBACK = ["0.0.0.0:2222", "[::]:2222", "192.0.2.1:2222", "ps.invalid:2222", "127.0.0.1.invalid:2222"]


def settings(keys, listen, *names, **more):
    """What `serve` and `check` make of their flags. It binds nothing."""
    files = {"tls_ca": "ca.pem", "tls_cert": "daemon.pem", "tls_key": "daemon.key", "token_file": "token"}
    return ServeFlags(listen=listen, **{name: keys / files[name] for name in names} | more).settings()


@pytest.mark.parametrize("listen", BEYOND_LOOPBACK)
def test_beyond_loopback_it_needs_both_tls_and_a_way_to_tell_who_calls(listen, keys):
    for names in ([], ["token_file"], ["tls_cert", "tls_key"]):
        with refused(md.InvalidArgument, "NOT_SECURED"):
            settings(keys, listen, *names)
        settings(keys, listen, *names, insecure=True)
    for name in ("token_file", "tls_ca"):
        settings(keys, listen, "tls_cert", "tls_key", name)


@pytest.mark.parametrize("listen", ["127.0.0.1:2222", "127.8.9.1:2222", "[::1]:2222", "localhost:2222"])
def test_on_loopback_it_needs_nothing(listen, keys):
    settings(keys, listen)


def test_the_refusal_says_how_to_fix_it(daemons):
    done = cli("check", *daemons.server_def({"ps": ["ps.invalid:2222"]}))
    assert_bad_configuration(done, "momentumd certs", "--tls-cert", "--token-file", "--insecure")


def test_credentials_that_cannot_work_are_refused_at_start(keys, strangers_keys, daemons):
    for names, more in [
        (["tls_cert"], {}),
        (["tls_ca"], {}),
        (["tls_cert"], {"tls_key": strangers_keys / "daemon.key"}),
        (["tls_cert", "tls_key"], {"tls_ca": keys / "token"}),
        (["tls_cert", "tls_key"], {"require_client_cert": True}),
        ([], {"read_token_file": keys / "read-token"}),
        (["token_file"], {"read_token_file": keys / "token"}),
        ([], {"token_file": keys / "missing"}),
        *(([], {"token_file": daemons.file(text)}) for text in ("", "# none\n", "short\n", "two long words\n")),
    ]:
        with refused(md.InvalidArgument, "BAD_CREDENTIALS"):
            settings(keys, "127.0.0.1:2222", *names, **more)


def test_certs_keeps_its_secrets_from_other_users(keys):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in keys.folder.iterdir()}
    secrets = {"ca.key", "daemon.key", "client.key", "token", "read-token"}
    assert modes.keys() == secrets | {"ca.pem", "daemon.pem", "client.pem"}
    assert {modes[name] for name in secrets} == {0o600}


def test_certs_run_again_names_the_hosts_and_keeps_the_authority_and_tokens(keys, tmp_path, daemons):
    cluster = daemons.file({"ps": ["a.invalid:1", "192.0.2.7:1"]})
    renewed = keys.copy(tmp_path / "keys").make("--cluster", cluster, "--host", "*.pods.invalid", "--days", 7)

    changed = {path.name for path in keys.folder.iterdir() if path.read_bytes() != (renewed / path.name).read_bytes()}
    assert changed == {"daemon.pem", "daemon.key", "client.pem", "client.key"}
    authority, certificate = (
        x509.load_pem_x509_certificate((renewed / name).read_bytes()) for name in ("ca.pem", "daemon.pem")
    )
    certificate.verify_directly_issued_by(authority)
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    hosts = {"a.invalid", "192.0.2.7", "*.pods.invalid", "localhost", "127.0.0.1", "::1"}
    assert {str(each.value) for each in names} == hosts
    assert (certificate.not_valid_after_utc - datetime.datetime.now(datetime.UTC)).days == 6


def test_certs_does_not_replace_an_authority_whose_key_is_elsewhere(keys, tmp_path):
    copy = keys.copy(tmp_path / "keys")
    (copy / "ca.key").unlink()
    assert_bad_configuration(cli("certs", "--out", copy.folder), "ca.key")
    assert (copy / "ca.pem").read_bytes() == (keys / "ca.pem").read_bytes()
