"""Random file operations land as a direct run would leave them, and lose nothing whatever the host does meanwhile.

Set SANDBOXRUN_RANDOM_CASES for a longer run. It is the number of cases for each test and each workspace.
"""

import itertools
import os
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from sandboxrun.fs.paths import is_within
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
CASES = int(os.environ.get("SANDBOXRUN_RANDOM_CASES", "12"))
random_cases = settings(max_examples=CASES, deadline=None, database=None, suppress_health_check=list(HealthCheck))

# The host only adds text and moves it about, so each line that it ever wrote must still be somewhere.
HOST_FORMS = [
    "echo {line} >> {p}", "mkdir -p {p} && echo {line} >> {p}/c", "mv -nT {p} {q}", "chmod 7{n}{n} {p}",
    "mv -T {p} ../away && sleep 0.0{n} && mv -T --backup=numbered ../away {p}",
    "git add -A && git commit -qm more", "git gc -q", "git commit -q --allow-empty -m more && git repack -qad",
]  # fmt: skip
host_paths = st.builds(lambda top, path: top + path[1:], st.sampled_from("tuu"), paths)
digits = st.integers(0, 7)
host_steps = st.tuples(st.integers(0, 60), st.sampled_from(HOST_FORMS), host_paths, host_paths, digits)
command_steps = st.tuples(st.sampled_from([form for form in FORMS if "ln -s" not in form]), paths, paths, digits)


@seed(20270102)
@random_cases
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


def lines_in(*folders):
    files = (content for folder in folders for _, content in snapshot(folder).values() if isinstance(content, bytes))
    return set(re.findall(r"line-[\w/]+", b"\n".join(files).decode()))


def disturb(box, operations, has_started, written):
    """Carry out the host's operations, and note for each new line whether the command had started by then."""
    for number, (pause, form, p, q, n) in enumerate(operations):
        time.sleep(pause / 1000)
        line, is_late = f"line-{number}", has_started.is_set()
        script = f"exec 2> /dev/null; {form.format(line=line, p=p, q=q, n=n)} && echo done || true"
        if box.sh(script).endswith("done\n") and "{line}" in form:
            written[line] = is_late


@seed(20270104)
@random_cases
@given(st.lists(command_steps, min_size=1, max_size=6), st.lists(host_steps, min_size=2, max_size=8))
def test_whatever_the_host_does_meanwhile_nothing_is_lost_or_blamed(each, make_box, operations, host_operations):
    box = make_box(*each.flags, name=f"example-{next(numbers)}")
    files = [f"{top}/{path}" for top in "tu" for path in ("a/a/a", "a/a/b", "a/c", "b/a", "c")]
    box.write({path: f"line-{path}\n" for path in files})
    box.sh("git add t u; git commit -qm tree")
    script = "; sleep 0.01; ".join(form.format(p=p, q=q, n=n) for form, p, q, n in operations)
    has_started, written = threading.Event(), dict.fromkeys(lines_in(box.repo), False)
    with ThreadPoolExecutor() as pool:
        process = box.start(box.arguments(f"set +e; echo started; {script}; true", "write: {allow: [t/]}\n"))
        host = pool.submit(disturb, box, host_operations, has_started, written)
        process.stdout.readline()
        has_started.set()
        result = box.finish(process)
        host.result()
    assert result.code in (0, 122), result.err

    named = {path for form, p, q, _ in operations for path in (p, q if "{q}" in form else p)}
    touched = {path for path in result.report["touched"] if "/sed" not in path}  # but for sed's temporary files
    for path in {change["path"] for change in result.report["changes"]} | touched:
        assert any(is_within(path, one) or is_within(one, path) for one in named), result.err

    assert {line for line, is_late in written.items() if is_late} <= lines_in(box.repo), result.err
    assert written.keys() <= lines_in(box.repo, *box.state.glob("repos/*/runs/*/undo")), result.err
    if result.report["outcome"] != "promoted" or box.cli("undo", "last").code == 0:
        assert written.keys() <= lines_in(box.repo), result.err
    shutil.rmtree(box.root, ignore_errors=True)
