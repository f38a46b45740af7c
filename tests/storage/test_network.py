"""Throttling, slow links, settings, redirects, odd servers and TLS, with the times scaled down."""

import itertools
import os
import pickle
import re
import signal
import socket
import ssl
import time
import traceback
import urllib.request
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import pytest

import gpuarr
from bench.object_server import ObjectServer, s3_options
from gpuarr.storage import clients, urls
from tests.support.samples import assert_same, filled
from tests.support.stores import AZURE_KEYS, NO_RETRIES, QUICK, SIGNED

pytestmark = pytest.mark.usefixtures("no_credentials")

X = filled((120, 50))
KEYS = "aws_access_key_id = {}\naws_secret_access_key = dummy-secret\n"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch, tmp_path):
    for name, value in QUICK["retry_config"]["backoff"].items():
        monkeypatch.setitem(clients._BACKOFF, name, value)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    clients._client.cache_clear()


@pytest.fixture
def stored(tmp_path):
    """To `web`, it is also s3://bucket/a.h5."""
    (tmp_path / "bucket").mkdir()
    gpuarr.save(X, path := tmp_path / "bucket/a.h5")
    return path


def load(url, **options):
    return gpuarr.load(url, "cpu", storage_options=options)


def hide_boto3(monkeypatch):
    for module in ("client_settings", "odd_keys"):
        monkeypatch.setattr(f"gpuarr.storage.{module}.find_spec", lambda name: None)


def test_retries_are_not_used_up_by_their_number(bucket):
    refusals = {"GET": iter([503] * 15), "PUT": iter([503, 429] * 8)}
    bucket.fault = lambda method, target: next(refusals[method], None)
    gpuarr.save(X, bucket.at("a.h5"), storage_options=bucket.settings)
    assert not any(next(each, None) for each in refusals.values())
    assert_same(load(bucket.at("a.h5"), **bucket.settings), X)


def test_retries_end_when_their_time_does(web, stored):
    web.fault = lambda _: 503
    with pytest.raises(OSError, match="503"):
        load(web.at(stored), retry_config={"retry_timeout": timedelta(seconds=0.05)})


def test_a_wrong_address_fails_without_the_long_retries():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="refused"):
            load(f"http://127.0.0.1:{unheard.getsockname()[1]}/a.h5")


def test_a_download_may_outlast_the_timeout_while_it_moves(web, stored):
    web.fault = lambda _: "slow"
    assert_same(load(web.at(stored), timeout=0.5, **NO_RETRIES), X)


def test_an_upload_has_time_for_its_size(bucket, monkeypatch):
    monkeypatch.setattr(clients, "_SENT_PER_TIMEOUT", 100)
    bucket.fault = lambda method, target: time.sleep(0.2 if method == "PUT" else 0)
    options = bucket.settings | NO_RETRIES | {"timeout": 0.1}
    gpuarr.save(X, bucket.at("a.h5"), storage_options=options)
    assert bucket.keys() == ["a.h5"]


def test_raising_the_timeout_helps(web, stored):
    web.delay = 0.05
    with pytest.raises(TimeoutError, match='raise "timeout"'):
        load(web.at(stored), timeout=0.01, **NO_RETRIES)
    assert_same(load(web.at(stored), timeout=20, **NO_RETRIES), X)


@pytest.mark.parametrize("timeout", [90, 90.0, "90", "1min 30s", "90000ms", timedelta(seconds=90)])
def test_the_forms_of_a_timeout(web, timeout):
    assert clients.client_for(web.url, {"timeout": timeout}).settings.stall_seconds == 90


def test_a_huge_timeout_is_as_good_as_none(web, stored):
    assert_same(load(web.at(stored), timeout=10**18), X)


@pytest.mark.parametrize("timeout", [0, -1, None, True, "soon", float("inf")])
def test_a_bad_timeout_is_named(web, stored, timeout):
    with pytest.raises(ValueError, match="timeout must be a number of seconds"):
        load(web.at(stored), timeout=timeout)


@pytest.mark.parametrize("call", ["save", "pack"])
def test_a_file_that_was_not_uploaded_is_kept(bucket, call):
    bucket.fault = lambda method, target: 403
    with pytest.raises(PermissionError) as caught:
        if call == "pack":
            gpuarr.pack(iter(X), bucket.at("a.h5"), shuffle=True, **bucket.options)
        else:
            gpuarr.save(X, bucket.at("a.h5"), **bucket.options)
    kept = kept_path(pickle.loads(pickle.dumps(caught.value)))  # as from a worker
    assert sorted(map(bytes, gpuarr.load(kept, "cpu", name="data"))) == sorted(map(bytes, X))


def kept_path(error):
    return Path(re.search(r"is kept at (\S+) for you to upload", str(error))[1])


def test_a_dask_save_keeps_only_a_file_that_completes_it(bucket, tmp_path):
    array = pytest.importorskip("dask.array").from_array(X, (60, 50))
    bucket.fault = lambda method, target: 403 if method == "PUT" else None
    with pytest.raises(PermissionError) as caught:
        gpuarr.dask.save(array, bucket.at("a.h5"), **bucket.options)
    assert "kept" not in str(caught.value) and not list(tmp_path.glob("gpuarr-unsent-*"))

    bucket.fault = lambda method, target: 403 if target.endswith("/b.h5?") else None
    with pytest.raises(PermissionError) as caught:
        gpuarr.dask.save(array, bucket.at("b.h5"), **bucket.options)
    bucket.fault = lambda method, target: None
    bucket.store().put("b.h5", kept_path(caught.value))
    assert_same(load(bucket.at("b.h5"), **bucket.settings), X)


def test_an_interrupted_upload_keeps_no_file(bucket, tmp_path):
    def fault(method, target):
        if method == "PUT":
            os.kill(os.getpid(), signal.SIGINT)
        return 403

    bucket.fault = fault
    with pytest.raises(KeyboardInterrupt):
        gpuarr.save(X, bucket.at("a.h5"), **bucket.options)
    assert not list(tmp_path.glob("gpuarr-unsent-*"))


def test_progress_covers_the_upload(bucket, monkeypatch, capsys):
    monkeypatch.setattr(urls, "_PARTS_IN_FLIGHT_BYTES", 0)
    values, events = filled((3 * urls.PART_BYTES,), "u1"), []
    bucket.fault = lambda method, target: events.append(method)
    note = lambda done, total: events.append(done / total)  # noqa: E731
    gpuarr.save(values, bucket.at("a.h5"), codec="none", progress=note, **bucket.options)
    shares = [event for event in events if isinstance(event, float)]
    assert shares == sorted(shares) and any(0.5 < share < 1 for share in shares)
    assert events.index(1.0) == len(events) - 1
    gpuarr.save(X, bucket.at("b.h5"), progress=True, **bucket.options)
    assert "uploading: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("endpoint", ["AWS_ENDPOINT", "AWS_ENDPOINT_URL"])
def test_the_environments_settings_count(web, stored, monkeypatch, endpoint):
    variables = {endpoint: web.url, "AWS_USER_AGENT": "from-the-environment"}
    variables |= {"AWS_ACCESS_KEY_ID": "dummy-id", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
    for name, value in (variables | {"AWS_DEFAULT_REGION": "eu-north-1"}).items():
        monkeypatch.setenv(name, value)
    assert_same(load("s3://bucket/a.h5", timeout=20), X)
    assert re.search(
        "eu-north-1.*from-the-env|from-the-env.*eu-north-1", web.requests[0].headers, re.S
    )
    load("s3://bucket/a.h5", user_agent="given", default_region="eu-west-3")
    assert "given" in web.requests[-1].headers


def test_a_profile_gives_keys_region_and_endpoint(web, stored, tmp_path, monkeypatch):
    pytest.importorskip("boto3")
    (folder := tmp_path / ".aws").mkdir()
    (folder / "config").write_text(f"[profile lab]\nregion = eu-west-3\nendpoint_url = {web.url}\n")
    with pytest.raises(PermissionError, match=r"ProfileNotFound.*check its name"):
        load("s3://bucket/a.h5", profile="lap", endpoint=web.url)
    (folder / "credentials").write_text("[lab]\n" + KEYS.format("dummy-old"))
    file = gpuarr.open("s3://bucket/a.h5", storage_options={"profile": "lab"})
    assert re.search(r"Credential=dummy-old/\d+/eu-west-3", web.requests[-1].headers)
    assert b"dummy" not in pickle.dumps(file) and b"lab" in pickle.dumps(file)

    (folder / "credentials").write_text("[lab]\n" + KEYS.format("dummy-new"))
    web.fault = lambda _: 403
    with pytest.raises(PermissionError):
        load("s3://bucket/a.h5", profile="lab")
    web.fault = lambda _: None
    assert_same(load("s3://bucket/a.h5", profile="lab"), X)
    assert "dummy-new" in web.requests[-1].headers


@pytest.mark.parametrize("has_boto3", [True, False])
def test_missing_credentials_are_named(web, stored, monkeypatch, has_boto3):
    if not has_boto3:
        hide_boto3(monkeypatch)
    with pytest.raises(PermissionError, match=r"no credentials.*skip_signature=True"):
        load("s3://bucket/a.h5", endpoint=web.url)
    assert not web.requests
    assert_same(load("s3://bucket/a.h5", endpoint=web.url, skip_signature=True), X)


def test_a_metadata_service_with_no_credentials_is_named(web):
    with pytest.raises(PermissionError, match="no credentials"):
        load("s3://bucket/a.h5", endpoint=web.url, metadata_endpoint=web.url)
    azure = {"endpoint": web.url, "account_name": AZURE_KEYS["account_name"]}
    with pytest.raises(PermissionError, match="no credentials"):
        load("az://box/a.h5", msi_endpoint=f"{web.url}/metadata/identity/oauth2/token", **azure)


def test_a_redirect_is_resolved_once_and_when_it_expires(web, stored, tmp_path, small_requests):
    options = {"client_options": {"default_headers": {"X-Api-Key": "very-secret"}}}
    with ObjectServer(tmp_path) as other:
        ticket = "?ticket=1"
        web.fault = lambda at: f"{other.url}/bucket/a.h5{ticket}" if "new" in at else "/new"
        other.fault = lambda target: None if target.endswith(ticket) else 403
        array = gpuarr.open(web.at(stored), storage_options=options)["data"]
        ticket = "?ticket=2"
        assert_same(array[...], X)
        assert len(web.requests) == 4 and len(other.requests) > 8
        assert all("very-secret" in request.headers for request in web.requests)
        assert "secret" not in str(other.requests)

        other.fault = lambda target: 403
        with pytest.raises(PermissionError, match=web.url) as caught:
            load(web.at(stored))
        assert "ticket" not in "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize(
    ("query", "options"),
    [("", {}), (SIGNED, {}), ("", {"default_headers": {"X-Api-Key": "very-secret"}})],
)
def test_a_failed_lookup_gives_nothing_away(web, stored, tmp_path, small_requests, query, options):
    with ObjectServer(tmp_path) as other:
        url, refusals = f"{web.url}/a.h5{query}", iter([503, 503])
        web.fault = lambda _: next(refusals, f"{other.url}/bucket/a.h5")
        assert_same(load(url, **options), X)
        assert len(web.requests) <= 4 and len(other.requests) > 8
        refusals = iter([503])
        assert urls.Url.parse(url, options).exists()
        if query or options:
            refusals = iter([503])
            with pytest.raises(OSError, match="HTTP 503"):
                load(url, **options, **NO_RETRIES)
        assert "secret" not in str(other.requests)


def test_a_failed_renewal_gives_nothing_away(web, stored, tmp_path, small_requests):
    with ObjectServer(tmp_path) as other:
        web.fault = lambda _: f"{other.url}/bucket/a.h5?old"
        array = gpuarr.open(web.at(stored), storage_options=NO_RETRIES)["data"]
        web.fault, other.fault = lambda _: 503, lambda target: 403 if "old" in target else None
        with pytest.raises(OSError, match="HTTP 503"):
            array[...]
        assert all("bytes=0-0" in request.headers for request in web.requests)
        web.fault = lambda _: f"{other.url}/bucket/a.h5?new"
        assert_same(array[...], X)


@pytest.mark.parametrize("excludes", ["example.org, 127.0.0.1", "127.0.0.0/8", "example.org"])
def test_the_lookup_takes_obstores_way_past_a_proxy(web, stored, tmp_path, monkeypatch, excludes):
    monkeypatch.setenv("no_proxy", "127.0.0.1")  # which the options overrule
    with ObjectServer(tmp_path) as other, ObjectServer(tmp_path) as proxy:
        target = f"{other.url}/bucket/a.h5"
        web.fault = proxy.fault = lambda at: target if SIGNED in at else None
        address = proxy.url.replace("//", "//me:word@")
        assert_same(load(web.at(stored), proxy_url=address, proxy_excludes=excludes), X)
        used, unused = (other, proxy) if "127" in excludes else (proxy, web)
        assert used.requests and not unused.requests
        assert "secret" not in str([each for each in used.requests if SIGNED not in each.target])
        assert all("Basic bWU6d29yZA==" in request.headers for request in proxy.requests)


def test_a_proxy_that_the_lookup_cannot_use_is_named(web, stored, tmp_path):
    with ObjectServer(tmp_path) as proxy:
        with pytest.raises(gpuarr.UnsupportedError, match="http:// proxy"):
            load(web.at(stored), proxy_url=proxy.url.replace("http", "https"))
        assert_same(load(web.at(stored), proxy_url=proxy.url), X)


def test_a_redirect_in_a_circle_is_named(web, stored):
    web.fault = lambda target: target
    with pytest.raises(OSError, match="redirects too many times"):
        load(web.at(stored))


def test_an_object_with_neither_tag_nor_date_is_read_in_one_piece(web, stored, small_requests):
    web.fault = lambda _: os.utime(stored, (0, 0)) or "no tags"
    array = gpuarr.open(web.at(stored))["data"]
    stored.write_bytes(bytes(stored.stat().st_size))
    assert_same(array[...], X)


def test_a_redirect_reaches_no_local_file(web, stored):
    web.fault = lambda _: stored.as_uri()
    with pytest.raises(OSError):
        load(web.at(stored), **NO_RETRIES)


def test_a_glob_passes_over_markers_and_odd_keys(bucket, monkeypatch):
    def rows(pattern):
        return len(gpuarr.Dataset(pattern, **bucket.options))

    def add(*keys):
        for key in keys:
            bucket.boto3().put_object(Bucket=bucket.name, Key=key)

    gpuarr.save(X, url := bucket.at("t/a/1.h5"), **bucket.options)
    add("t/", "t/a/", "t/empty/", "t/a_$folder$")
    assert rows(bucket.at("t/**")) == len(X)
    add("t/a/2.npy")
    with pytest.raises(gpuarr.CorruptFileError, match="empty"):
        rows(bucket.at("t/**"))
    add("t/a//log", "t/a/z//log")
    assert rows(bucket.at("t/a/*.h5")) == rows(bucket.at("t/**/*.h5")) == len(X)
    if "GPUARR_TEST_STORE" not in os.environ:  # others may tidy such keys
        hide_boto3(monkeypatch)
        with pytest.raises(gpuarr.UnsupportedError, match="list of URLs"):
            rows(bucket.at("t/a/*.h5"))
        assert rows([url]) == len(X)


@pytest.mark.parametrize("cause", ["Content-Length", "new date each time"])
def test_an_odd_server_is_refused_by_its_cause(web, stored, tmp_path, small_requests, cause):
    dates = itertools.count()

    def fault(_):
        os.utime(stored, (0, next(dates)))
        return "no length" if cause == "Content-Length" else "no tags"

    web.fault = fault
    with pytest.raises(gpuarr.UnsupportedError, match=f"{cause}.*download the file"):
        load(web.at(stored))
    urllib.request.urlretrieve(web.at(stored), tmp_path / "copy.h5")
    assert_same(load(tmp_path / "copy.h5"), X)


def test_a_server_that_dates_each_answer_is_read(web, stored, small_requests):
    dates = itertools.count(time.time())
    web.fault = lambda _: os.utime(stored, (0, next(dates))) or "no tags"
    assert_same(load(web.at(stored)), X)


def test_tls_with_a_certificate_of_ones_own(stored, tmp_path, no_gc):
    authority = write_certificate(tmp_path / "server.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    server = ObjectServer(tmp_path)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    endpoint = server.url.replace("http", "https")
    with server:
        with pytest.raises(ConnectionError, match="not trusted"):  # and not after three minutes
            gpuarr.save(X, "s3://bucket/b.h5", storage_options=s3_options(endpoint))
        for url, options in {
            f"{endpoint}/bucket/a.h5": {},
            f"{endpoint}/bucket/a.h5{SIGNED}": {},
            "s3://bucket/a.h5": s3_options(endpoint),
        }.items():
            with pytest.raises(ConnectionError, match=r'not trusted.*"root_certificate"'):
                load(url, **options)
            assert_same(load(url, root_certificate=authority, **options), X)

        with ObjectServer(tmp_path) as plain:
            server.fault = lambda _: f"{plain.url}/bucket/a.h5"
            with pytest.raises(OSError):
                load(f"{endpoint}/a.h5", root_certificate=authority)
            signed = f"{endpoint}/a.h5{SIGNED}"
            with pytest.raises(OSError, match='set "allow_http"'):
                load(signed, root_certificate=authority)
            assert not plain.requests
            assert_same(load(signed, root_certificate=authority, allow_http=True), X)


def write_certificate(path):
    """For 127.0.0.1, with its key. It signs itself, so it is also returned as the authority."""
    x509 = pytest.importorskip("cryptography.x509")
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    certificate = builder.add_extension(host, False).sign(key, hashes.SHA256()).public_bytes(pem)
    form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    path.write_bytes(certificate + key.private_bytes(pem, *form))
    return certificate.decode()
