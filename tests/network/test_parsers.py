import gzip
import ssl
import zlib
from base64 import b64encode
from contextlib import suppress
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxrun.network.bodies import inflate
from sandboxrun.network.masking import mask, mask_stream, spellings_to_mask
from sandboxrun.network.plan import parse_url
from sandboxrun.network.tunnels import MAX_START_BYTES, TunnelStart, read_tunnel_start
from tests.network.rig import KEY

fuzz = settings(derandomize=True, database=None, deadline=None, max_examples=150)
cuts = st.lists(st.integers(0, 200), max_size=12)
HIDDEN = spellings_to_mask([KEY.encode()])


def field(width, value):
    return len(value).to_bytes(width) + value


def hello(*names, record=1 << 14):
    extensions = b"".join(b"\0\0" + field(2, field(2, b"\0" + field(2, name))) for name in names)
    message = b"\1" + field(3, bytes(34) + field(1, b"") + field(2, b"\x13\1") + field(1, b"\0") + field(2, extensions))
    return b"".join(b"\x16\3\1" + field(2, message[at : at + record]) for at in range(0, len(message), record))


def pieces(data, points):
    return [data[start:end] for start, end in pairwise([0, *sorted(points), None])]


def test_a_real_hello_is_undecided_until_its_last_byte():
    out = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), out, server_hostname="A.test").do_handshake()
    data = out.read()
    assert read_tunnel_start(data) == TunnelStart("tls", "a.test")
    assert all(read_tunnel_start(data[:size]) is None for size in range(len(data)))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (hello(b"a.test", record=1), TunnelStart("tls", "a.test")),
        (hello(), TunnelStart("tls")),
        (b"GET / HTTP/1.1\r\n", TunnelStart("http")),
        (b"GET / HT", None),
        (b"PRI * HTTP/2.0\r\n", TunnelStart("other")),
        (b"SSH-2.0-x\r\n", TunnelStart("other")),
        (b"A" * (MAX_START_BYTES + 1), TunnelStart("other")),
    ],
    ids=range(7),
)
def test_openings(data, expected):
    assert read_tunnel_start(data) == expected


@pytest.mark.parametrize(
    "data", [hello(b"a.test", b"b.test"), hello(b"a.test\0b"), b"\x16\3\1\0\0" * 14000], ids=["two", "nul", "endless"]
)
def test_a_doubtful_hello_is_refused(data):
    with pytest.raises(ValueError):
        read_tunnel_start(data)


@fuzz
@given(st.dictionaries(st.integers(0, len(hello(b"a.test")) - 1), st.integers(0, 255), max_size=3))
def test_a_damaged_hello_never_yields_a_name_that_it_does_not_hold(damage):
    data = bytes(damage.get(at, byte) for at, byte in enumerate(hello(b"a.test")))
    with suppress(ValueError):
        opening = read_tunnel_start(data)
        assert opening is None or (opening.server_name or "").encode() in data.lower()


@fuzz
@given(st.text("aB1.:/?#@[]\\% ", max_size=10))
def test_a_url_that_parses_is_written_back_as_the_same_url(rest):
    try:
        url = parse_url(f"http://{rest}")
    except ValueError:
        return
    assert parse_url(f"http://{url.authority}{url.path}") == url


@fuzz
@given(st.lists(st.sampled_from([*HIDDEN, KEY[:9].encode(), b"s", b"\n"]), max_size=8).map(b"".join), cuts)
def test_no_chunking_gets_a_key_through(data, points):
    masked = b"".join(mask_stream(pieces(data, points), HIDDEN))
    assert len(masked) == len(data) and not any(spelling in masked for spelling in HIDDEN)


def test_only_what_could_start_a_key_is_held():
    assert list(mask_stream([b"data: a\n\n", b"b sk-inv", b"ite", b" sk-"], HIDDEN)) == [
        *(b"data: a\n\n", b"b ", b"sk-invite", b" ", b"sk-")
    ]


@pytest.mark.parametrize("user", [b"", b"a", b"ab"])
def test_a_key_is_found_at_any_offset_in_base64(user):
    assert mask(b64encode(user + b":" + KEY.encode()), HIDDEN).count(b"*") >= len(KEY)


@fuzz
@given(st.binary(max_size=60), cuts)
def test_inflating_does_not_depend_on_chunking(data, points):
    assert b"".join(inflate(pieces(gzip.compress(data) * 2, points))) == data * 2


def test_a_bomb_inflates_in_small_pieces_and_a_cut_body_fails():
    bomb = gzip.compress(bytes(20 << 20))
    sizes = [len(piece) for piece in inflate([bomb])]
    assert sum(sizes) == 20 << 20 and max(sizes) <= 1 << 16
    with pytest.raises(zlib.error):
        list(inflate([bomb[:100]]))
