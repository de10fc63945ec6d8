"""No stack permits what one of its layers forbids."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxrun.judge.changes import ChangeSet
from sandboxrun.judge.commands import judge_command
from sandboxrun.judge.paths import Facts
from sandboxrun.judge.verdict import judge
from sandboxrun.network.plan import allowlist
from sandboxrun.policy.hosts import Destination, permits
from sandboxrun.sandbox.contents import passes_variable
from tests.support.rules import added, rules_of


def some(*items):
    return st.lists(st.sampled_from(items), max_size=3)


def section(**keys):
    return st.fixed_dictionaries({}, optional=keys)


patterns = some("**", "a/", "a/x", "*/x", "b/", "x")
layers = section(
    write=section(allow=patterns, deny=patterns, review=patterns, discard=patterns, max_deletes=st.integers(0, 99)),
    hide=patterns,
    reveal=some("a/.env", ".env"),
    env=section(**{"pass": some("A*", "AB", "A_KEY", "*")}),
    network=section(allow=some("a.test", "*.a.test", "b.test")),
    commands=section(allow=some("git", "git log", "ls"), deny=some("git push", "ls")),
)


def lands(rules, path):
    verdict = judge(rules, Facts(), ChangeSet((added(path),)))
    return bool(verdict.changes) and not verdict.findings


def permitted(*stack):
    rules = rules_of(*("".join(f"{key}: {json.dumps(value)}\n" for key, value in layer.items()) for layer in stack))
    policy = rules.policy
    return {
        *(f"write {path}" for path in ("x", "a/x", "a/y", "b/x") if lands(rules, path)),
        *(f"see {path}" for path in ("a/x", "x", ".env", "a/.env") if not rules.hides(path, False)),
        *(f"pass {name}" for name in ("AB", "AC", "A_KEY", "B") if passes_variable(policy, name, "", set)),
        *(f"reach {h}" for h in ("a.test", "x.a.test", "b.test") if permits(allowlist(policy), Destination(h, 443))),
        *(
            f"start {line}"
            for line in ("git log", "git push", "ls")
            if not judge_command(policy, line.split()[0], line.split())
        ),
        *(f"delete {count}" for count in (1, 40, 70) if count <= policy.write.max_deletes.value),
    }


def alone(layer):
    """A later layer by itself: what it leaves out is open, and it grants no discard."""
    write = {"allow": ["**"], "max_deletes": 99} | layer.get("write", {}) | {"discard": []}
    env = {"pass": [*layer.get("env", {}).get("pass", ["*", "A_KEY"])]}
    env["pass"] += ["A_KEY"] * bool({"A*", "*"} & set(env["pass"]))
    network = {"allow": ["a.test", "*.a.test", "b.test"]} | layer.get("network", {})
    return {"reveal": [".env", "a/.env"]} | layer | {"write": write, "env": env, "network": network}


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(layers, st.lists(layers, min_size=1, max_size=2))
def test_layers_only_narrow(base, later):
    stack = permitted(base, *later)
    assert stack <= permitted(base)
    assert all(stack <= permitted(alone(layer)) for layer in later)


def test_a_key_that_is_left_out_changes_nothing():
    base = {"write": {"allow": ["a/"], "max_deletes": 80}, "reveal": [".env"], "network": {"allow": ["a.test"]}}
    assert permitted(base, {}) == permitted(base) >= {"write a/x", "see .env", "reach a.test", "delete 70"}
