import pytest

from sandboxrun.network.destinations import Permit, Refusal, admit_destination, check_addresses, check_server_name
from sandboxrun.network.dial import parent_proxy
from sandboxrun.policy.hosts import Destination, parse_destination
from tests.network.rig import PUBLIC, plan


@pytest.mark.parametrize(
    ("asked", "file", "advice"),
    [
        ("b.test:443", None, "sandboxrun allow host b.test"),
        ("b.test:81", None, "sandboxrun allow host b.test:81"),
        ("10.0.0.1:80", None, "sandboxrun allow host 10.0.0.1:80"),
        ("[::1]:80", None, "sandboxrun allow host '[::1]:80'"),
        ("b.test:443", "p.yaml", "add 'b.test' to network.allow in p.yaml"),
        ("a.test:22", None, "use an https remote for git"),
    ],
)
def test_a_denial_says_what_would_allow_it(asked, file, advice):
    with pytest.raises(Refusal) as raised:
        admit_destination(plan("a.test", policy_file=file), parse_destination(asked))
    assert raised.value.status == 403 and raised.value.message.endswith(advice)


def test_upstreams_and_forwards_are_implied():
    implied = plan(upstream="https://api.test/v1", forwards=(5432,))
    model, database = Destination("api.test", 443), Destination("127.0.0.1", 5432)
    assert admit_destination(implied, model) == Permit(model, any_address=True, key="credentials")
    assert admit_destination(implied, database) == Permit(
        database, any_address=True, any_protocol=True, key="network.forward", is_opaque=True
    )
    for other in ("api.test:80", "b.test:5432"):
        with pytest.raises(Refusal):
            admit_destination(implied, parse_destination(other))


@pytest.mark.parametrize("entry", ["b.a.test", "*.a.test", "*.a.test:443"])
def test_only_an_exact_entry_may_resolve_inwards(entry):
    to, addresses = Destination("b.a.test", 443), [PUBLIC, "10.0.0.1"]
    check_addresses(plan(), admit_destination(plan("b.a.test:443"), to), addresses)
    with pytest.raises(Refusal, match=r"resolves to 10\.0\.0\.1.*b\.a\.test:443"):
        check_addresses(plan(), admit_destination(plan(entry), to), addresses)


def test_tls_needs_a_server_name_unless_the_host_is_an_address():
    check_server_name(Permit(Destination(PUBLIC, 443)), None)
    with pytest.raises(Refusal, match="no server name"):
        check_server_name(Permit(Destination("a.test", 443)), None)


@pytest.mark.parametrize(
    ("no_proxy", "asked", "direct"),
    [
        ("", "a.test:443", False),
        ("", "localhost:81", True),
        ("", "127.0.0.2:81", True),
        ("*", "a.test:443", True),
        ("x, .A.test", "b.a.test:443", True),
        ("a.test", "ba.test:443", False),
        ("a.test:443", "a.test:443", True),
        ("a.test:444", "a.test:443", False),
        ("x,10.0.0.0/8", "10.1.2.3:443", True),
        ("[fd00::1]", "[fd00::1]:443", True),
    ],
)
def test_no_proxy(no_proxy, asked, direct):
    environ = {"HTTPS_PROXY": "corp.test:8080", "NO_PROXY": no_proxy}
    assert (parent_proxy(environ, parse_destination(asked), plain_http=False) is None) is direct


@pytest.mark.parametrize("value", ["socks5://me:hunter2@corp.test:1", "http://me:hunter2@", "http://me:hunter2"])
def test_an_unusable_company_proxy_is_not_bypassed_or_quoted(value):
    with pytest.raises(Refusal, match="https_proxy must read") as raised:
        parent_proxy({"https_proxy": value}, Destination("a.test", 443), plain_http=False)
    assert "hunter2" not in raised.value.message
