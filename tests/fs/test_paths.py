import os

from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxrun.fs.host import resolve_on_host
from sandboxrun.fs.paths import resolve

paths = st.lists(st.sampled_from(["a", "b", "l", "m", "..", ".", ""]), min_size=1, max_size=4).map("/".join)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(paths, paths, paths)
def test_the_resolver_agrees_with_the_kernel(tmp_path_factory, first, second, asked):
    top = tmp_path_factory.mktemp("links").resolve()
    (top / "a/b").mkdir(parents=True)
    (top / "l").symlink_to(first or ".")
    (top / "a/m").symlink_to(f"{top}/{second}")
    if os.path.exists(whole := f"{top}/{asked}"):
        assert f"/{resolve_on_host(whole).path}" == os.path.realpath(whole)


def test_a_way_out_of_the_root_and_a_loop_lead_nowhere():
    links = {"up": "a/../..", "absolute": "/etc", "inside": "/repo/a", "loop": "loop"}
    found = {name: resolve(name, links.get, "/repo") for name in links}
    assert {name: way.path for name, way in found.items()} == {
        "up": None,
        "absolute": None,
        "inside": "a",
        "loop": None,
    }
    assert [name for name, way in found.items() if way.is_loop] == ["loop"]
