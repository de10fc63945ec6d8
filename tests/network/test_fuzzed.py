"""Generated input for what is read inside TLS: frames, paths, counts of tokens, settings, redirects and TLS itself."""

import json
import posixpath
import re
import socket
import ssl
from contextlib import suppress
from types import SimpleNamespace
from unicodedata import normalize
from urllib.parse import unquote, urlsplit

import h11
import hypothesis
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from sandboxrun.network import settings, websocket
from sandboxrun.network.authority import current_authority
from sandboxrun.network.bodies import TooLarge
from sandboxrun.network.destinations import Refusal
from sandboxrun.network.plan import Gateway, GuardPlan, Usage
from sandboxrun.network.rewriting import _local_url
from sandboxrun.network.routes import RequestLine, rules_fault
from sandboxrun.network.usage import Meter
from sandboxrun.policy.hosts import Destination, parse_rules
from sandboxrun.policy.keys import Limit
from tests.network.rig import plan, read_all
from tests.network.test_parsers import cuts, fuzz, pieces

POST = h11.Request(method="POST", target="/v1/chat/completions", headers=[("Host", "a.test")])
keys = st.just(b"") | st.binary(min_size=4, max_size=4)
payloads = st.binary(max_size=20) | st.sampled_from([125, 126, 127, 65535, 65536]).map(lambda size: b"a" * size)


def joined(*words, size=10):
    return st.lists(st.sampled_from(words), max_size=size).map(words[0][:0].join)


def frame(first, key, payload):
    """Write a frame as section 5.2 of RFC 6455 does."""
    size = len(payload)
    code, width = (size, 0) if size < 126 else (126, 2) if size < 65536 else (127, 8)
    head = bytes([first, code | 128 * bool(key)]) + (size.to_bytes(width) if width else b"")
    return head + key + (bytes(byte ^ key[at % 4] for at, byte in enumerate(payload)) if key else payload)


def relayed(data, points, inspect):
    chunks = (chunk or None for chunk in pieces(data, points))
    return b"".join(websocket.inspected(websocket.frames_in(lambda: next(chunks, b""), b""), inspect))


@fuzz
@given(st.lists(st.lists(payloads, min_size=1, max_size=3), max_size=2), keys, cuts)
def test_each_message_is_read_whole_and_leaves_in_its_own_frames(messages, key, points):
    def wire(change):
        return b"".join(
            frame(128 * (at == len(parts) - 1) | 2 * (at == 0), key, change(part))
            for parts in messages
            for at, part in enumerate(parts)
        )

    seen = []
    assert relayed(wire(bytes), points, lambda message: seen.append(message) or message.upper()) == wire(bytes.upper)
    assert seen == [b"".join(parts) for parts in messages]


@fuzz
@given(st.binary(max_size=40) | joined(b"\x81", b"\x01", b"\x89", b"\0", b"\x80", b"\x7e", b"\x7f", size=30), cuts)
def test_garbage_frames_never_grow(data, points):
    with suppress(Refusal, TooLarge):
        assert len(relayed(data, points, bytes)) <= len(data)


STEPS = {
    "decode": unquote,
    "old escapes": lambda path: re.sub("%u([0-9a-f]{4})", lambda found: chr(int(found[1], 16)), path),
    "parameters": lambda path: re.sub(";[^/]*", "", path),
    "backslashes": lambda path: path.replace("\\", "/"),
    "spaces": lambda path: re.sub(r"\s+(?=/|$)", "", path),
    "end": lambda path: re.split("[\0?#]", path)[0],
    "forms": lambda path: normalize("NFKC", path),
    "dots": posixpath.normpath,
}
WORDS = (
    "/", "/", "/", "..", ".", "a", "%2e", "%2f", "%5c", "\\", ";", "%25", "2e", "%20", "%00", "%09", "%u002e", "%c0%ae",
    "%ef%bc%8e", "%ef%b8%b0", "%ef%bc%85", "%ef%bc%9b", "%e2%84%80", "%c2%a0", "%c2%85", "?", "#",
)  # fmt: skip


@fuzz
@given(joined(*WORDS, size=6), st.lists(st.sampled_from(list(STEPS)), max_size=5))
@example("%ef%b8%b0/a", ["decode", "forms"])
@example("..%c2%a0/a", ["decode", "spaces"])
@example("..%ef%bc%9b/a", ["decode", "forms", "parameters"])
@example("%e2%84%80", ["decode", "forms"])
def test_no_server_reads_a_permitted_path_as_one_outside_the_pattern(rest, steps):
    path = f"/repos/{rest}".partition("?")[0]
    for step in (*steps, "dots"):
        path = STEPS[step](path)
    for pattern, inside in (("/repos/**", "(?s)/repos(/.*)?"), ("/repos/*", "/repos/[^/]+")):
        rules = [replace(rule, paths=(pattern,)) for rule in parse_rules("a.test")]
        if not rules_fault(rules, Destination("a.test", 443), RequestLine("GET", f"/repos/{rest}")):
            assert re.fullmatch(inside, path)


def counted(data, points, kind):
    meter, reply = Meter(GuardPlan()), h11.Response(status_code=200, headers=[("Content-Type", kind)])
    assert b"".join(meter.counting(POST, reply, iter(pieces(data, points)))) == data
    return meter.usage


documents = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["usage", "message", "response", "input_tokens", "stream"]), inner, max_size=3
        )
    ),
    max_leaves=6,
).map(lambda document: json.dumps(document).encode())
damaged = joined(b'{"usage":', b'{"', b'":', b"\xff", b"}", b"[", b"]", b"1", b"1e999", b"\\ud800", b'"', b"\ndata:")


@fuzz
@given(documents | damaged, cuts)
def test_any_reply_passes_unchanged_and_its_count_does_not_depend_on_chunking(data, points):
    for text, kind in ((data, "application/json"), (b"data: %s\r\n\r\n" % data, "text/event-stream")):
        assert counted(text, points, kind).input_tokens >= 0
    event = b'data: {"usage": {"input_tokens": 7, "output_tokens": 3}}\n\n'
    assert counted(b": %s\n" % data.replace(b"\n", b"") + event * 2, points, "text/event-stream") == Usage(7, 3)


@fuzz
@given(documents | damaged)
def test_any_request_body_keeps_a_true_length(data):
    meter = Meter(GuardPlan(tokens=Limit("limits.tokens", 9, text="9")))
    request, body = meter.asking_for_usage(Destination("a.test", 443), POST, iter([data]))
    assert int(dict(request.headers)[b"content-length"]) == len(b"".join(body))


@fuzz
@given(joined("a.test", "b.test", "@", ":", "/", "?", "#", "8", size=6))
@example("a.test?@b.test")
@example("8@a.test@b.test")
def test_a_setting_names_the_host_that_a_client_would_reach(rest):
    found = settings._AUTHORITY.match(f"https://{rest}")
    assert not found or found[1] == urlsplit(f"https://{rest}").netloc.rpartition("@")[2]


@fuzz
@given(
    joined("url", "a", ": ", "\n", " ", "\t", "//a.test", "&x ", "*x", "[", "]", "{", "}", "? ", '"', "\\U", "f" * 8)
)
@example('"\\Uffffffff"')
def test_any_settings_yield_only_pairs_of_text(text):
    for url, value in (*settings._in_document(text), *settings._in_lines(text)):
        assert isinstance(url, str) and isinstance(value, str)


@pytest.mark.parametrize(("spelling", "hosts"), [("sandboxrun-masked-1", []), (r"\x73andboxrun-masked-1", ["a.test"])])
def test_a_placeholder_that_the_file_itself_holds_claims_no_key(tmp_path, spelling, hosts):
    text = f'//a.test:\n  npmAuthToken: invented-90b1c7e2d4a6f358\n//b.test:\n  note: "{spelling}"\n'
    (tmp_path / ".yarnrc.yml").write_text(text)
    found = settings.keys_in_settings(SimpleNamespace(repo=str(tmp_path), masked={".yarnrc.yml"}))
    assert [key.rules[0].host for key in found] == hosts


@fuzz
@given(joined(b"https:", b"//", b"/", b"a.test", b"b.test", b"/v1", b"@", b":443", b"?", b"#", b"\\", b"\xe9", b"["))
def test_a_redirect_stays_as_it_is_or_leads_to_the_gateway(location):
    url = _local_url(Gateway(3129, "https://a.test/v1", {}), location)
    assert url == location or (url.startswith(b"http://127.0.0.1:3129/") and b"/v1" in location)


@pytest.mark.parametrize("stage", ["handshake", "records", "content"])
def test_garbage_in_tls_ends_the_connection_and_reaches_no_server(serve, start, certificate, tmp_path, stage):
    server, authority = serve(tls=certificate[1]), current_authority(str(tmp_path))
    rig = start(replace(plan("api.test", environ={"SSL_CERT_FILE": certificate[0]}), authority=authority), server)
    context = ssl.create_default_context(cafile=f"{authority}/certificate.pem")

    @hypothesis.settings(fuzz, max_examples=fuzz.max_examples // 5)
    @given(st.binary(max_size=30) | joined(b"\x17\3\3", b"\x16\3\3", b"\x15\3\3", b"\x14\3\3", b"\0\1", b"\0\0", b"\1"))
    def send(garbage):
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(incoming, outgoing, server_hostname="api.test")
        with rig.tunnel("api.test:443") as sock:
            while not tls.version():
                with suppress(ssl.SSLWantReadError):
                    tls.do_handshake()
                sock.sendall(outgoing.read())
                if stage == "handshake" or tls.version():
                    break
                incoming.write(sock.recv(1 << 16))
            if stage == "content":
                tls.write(garbage)
            with suppress(ConnectionError):  # a timeout is no such error, so a hang fails
                sock.sendall(outgoing.read() or garbage)
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_WR)
                read_all(sock)

    send()
    assert not server.seen
