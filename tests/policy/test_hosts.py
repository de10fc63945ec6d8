import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxrun.policy.hosts import (
    Destination,
    bracketed,
    is_internal,
    lists_exactly,
    parse_destination,
    parse_host,
    parse_rules,
    permits,
)
from sandboxrun.policy.presets import PRESETS


def layers(*entries):
    return tuple(parse_rules(entry) for entry in entries)


@pytest.mark.parametrize(
    ("entry", "asked", "expected"),
    [
        ("a.test", "A.Test.:443", True),
        ("A.TEST.", "a.test:80", True),
        ("a.test", "a.test:22", False),
        ("a.test", "b.a.test:443", False),
        ("a.test:8443", "a.test:443", False),
        ("*.a.test", "c.b.a.test:443", True),
        ("*.a.test", "a.test:443", False),
        ("*.a.test", "evila.test:443", False),
        ("*.a.test:81", "b.a.test:81", True),
        ("[::1]:81", "[0:0::1]:81", True),
        ("127.0.0.1:81", "[::ffff:7f00:1]:81", True),
        ("@pypi", "files.pythonhosted.org:443", True),
    ],
)
def test_matching(entry, asked, expected):
    assert permits(layers(entry), parse_destination(asked)) is expected


def test_layers_intersect_and_none_permits_nothing():
    to = Destination("b.a.test", 443)
    assert permits(layers("*.a.test", "b.a.test"), to)
    assert not permits(layers("*.a.test", "c.a.test"), to)
    assert not permits((), to) and not permits(((),), to) and not lists_exactly((), to)


def test_a_later_layer_cannot_make_an_entry_exact():
    to = Destination("b.a.test", 443)
    assert lists_exactly(layers("b.a.test:443", "b.a.test:443"), to)
    assert not lists_exactly(layers("*.a.test:443", "b.a.test:443"), to)
    assert not lists_exactly(layers("b.a.test"), to)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_parses(preset):
    rules = parse_rules(preset)
    assert len({(rule.host, rule.wildcard) for rule in rules}) == len(PRESETS[preset])
    assert all(rule.methods == ("GET", "HEAD") or rule.paths for rule in rules)


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ("https://me:pw@a.test/x", "only its host, 'a.test'"),
        ("*", "too wide"),
        ("*.", "too wide"),
        ("a.*.test", "too wide"),
        ("@pip", "@pypi"),
        ("localhost", "'localhost:PORT'"),
        ("10.0.0.1", "'10.0.0.1:PORT'"),
        ("[::1]", "'[::1]:PORT'"),
        ("::1", "[ADDRESS]:PORT"),
        ("10.0.0.0/8", "range"),
        ("*.1.2.3.4", "wildcard on an address"),
        ("a.test:0", "1 to 65535"),
        ("a.test:65536", "1 to 65535"),
        ("me@a.test", "only the host"),
        ("bücher.test", "xn--"),
        ("", "not a host name"),
    ],
)
def test_a_bad_entry_names_the_fix(entry, advice):
    with pytest.raises(ValueError) as raised:
        parse_rules(entry)
    assert advice in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        *("2130706433", "127.1", "0x7f000001", "0x7f.0.0.1", "0177.0.0.1", "127.0.0.1.", "1.2.3.4.5", "a.0x"),
        *("a.test\0.b.test", "a.test\n", "a..test", ".a.test", "a.test..", "a b", "a%2eb", "a\\b", "-a.test"),
        *("[fe80::1%eth0]", "[127.0.0.1]", "[a.test]", "\N{KELVIN SIGN}.test", "a" * 64, "a." * 130 + "a"),
    ],
)
def test_an_ambiguous_spelling_is_refused(text):
    with pytest.raises(ValueError):
        parse_host(text)


@pytest.mark.parametrize(
    "host",
    [
        *("0.0.0.0", "127.9.9.9", "10.0.0.1", "172.16.0.1", "192.168.0.1", "100.100.100.200", "169.254.169.254"),
        *("168.63.129.16", "192.0.0.192", "224.0.0.1", "255.255.255.255", "198.18.0.1", "localhost", "a.localhost"),
        *("::", "::1", "fe80::1", "fd00:ec2::254", "fec0::1", "ff0e::1", "::ffff:10.0.0.1", "::10.0.0.1"),
        *("64:ff9b::a00:1", "64:ff9b:1::1", "2002:a00:1::", "2001::1"),
    ],
)
def test_internal_hosts(host):
    assert is_internal(host)


@pytest.mark.parametrize("host", ["93.184.216.34", "2606:4700::1111", "64:ff9b::5db8:d822", "localhost.test"])
def test_public_hosts(host):
    assert not is_internal(host)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from([*"aZ019.:[]*@/-% \0é", "0x", "::", "127.0.0.1", "ffff:"]), max_size=7).map("".join))
def test_any_entry_is_refused_or_has_one_stable_spelling(entry):
    try:
        rules = parse_rules(entry)
    except ValueError as error:
        assert str(error).isprintable()
    else:
        assert all(parse_host(bracketed(rule.host)) == rule.host for rule in rules)
