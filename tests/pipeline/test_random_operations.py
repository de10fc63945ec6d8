"""Random file operations land as a direct run would leave them, and `undo` restores the start."""

import itertools
import shutil

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.support.box import snapshot

paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map(lambda names: "/".join(["t", *names]))
FORMS = [
    "echo {n} > {p}", "echo {n} >> {p}", "true > {p}", "mkdir -p {p}", "rm -rf {p}", "rm -rf {p}; mkdir {p}",
    "mv -T {p} {q}", "rm -rf {q}; mv -T {p} {q}", "cp -aT {p} {q}", "chmod 7{n}{n} {p}", "touch {p}",
    "rm -rf {p}; echo {n} > {p}", "rm -rf {p}; ln -s {name} {p}", "sed -i s/^/{n}/ {p}",
]  # fmt: skip
steps = st.builds(
    lambda form, **parts: form.format(**parts),
    st.sampled_from(FORMS),
    p=paths,
    q=paths,
    n=st.integers(0, 7),
    name=st.sampled_from("abc"),
)
START = "mkdir -p t/a/a t/a/b t/b; echo 1 | tee t/a/a/a t/a/a/b t/a/c t/b/a t/c; ln -s a t/b/c"
numbers = itertools.count()


@seed(20270102)
@settings(max_examples=30, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(steps, min_size=4, max_size=16))
def test_promotion_equals_a_direct_run_and_undo_restores_the_start(each, make_box, operations):
    box = make_box(*each.flags, name=f"example-{next(numbers)}")
    script = "; ".join(["set +e", *operations, "true"])
    box.sh(START)
    start = snapshot(box.repo)
    twin = shutil.copytree(box.repo, box.root / "twin", symlinks=True)
    box.sh(f"exec 2> /dev/null; {script}", twin)
    result = box.lands(script, "write: {allow: [t/]}\n")
    assert snapshot(box.repo) == snapshot(twin)
    if result.report["outcome"] == "promoted":
        assert box.cli("undo", "last").code == 0
    assert snapshot(box.repo) == start
