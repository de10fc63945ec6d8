import pytest

HOSTILE = "a,b: 100% ##[error]<img src=x>```.md"


@pytest.fixture
def github(box):
    return {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(box.root / "summary.md")}


def commands(text):
    return [line for line in text.splitlines() if line.lstrip().startswith("::")]


def test_names_stay_text(box, github):
    result = box.stays_out(["touch", HOSTILE, "x\n::add-mask::y"], env=github)
    assert result.out == "" and "##[" not in result.err
    assert all(line.startswith("::error file=") for line in commands(result.err))
    assert "::error file=a%2Cb%3A 100%25 #\\u0023[error]<img src=x>```.md,title=sandboxrun write.allow::" in result.err
    heading, *block = filter(None, (box.root / "summary.md").read_text().splitlines())
    assert heading == "### sandboxrun: refused"
    assert all(line.startswith("    ") for line in block) and any(HOSTILE in line for line in block)


def test_apply_annotates_from_the_top_of_the_workspace(box, github):
    assert not commands(box.stays_out("echo x > README.md").err)
    result = box.cli("apply", "last", "--json", env=github | {"GITHUB_WORKSPACE": str(box.root)})
    assert commands(result.err)[0].startswith("::error file=repo/README.md,") and not commands(result.out)
    assert "README.md" in (box.root / "summary.md").read_text()


def test_a_summary_that_cannot_be_written_changes_no_outcome(box, github):
    result = box.lands("touch bots/a", env=github | {"GITHUB_STEP_SUMMARY": str(box.root / "no/such")})
    assert "summary was not written" in result.err


def test_a_patch_is_left_as_it_is(box, github):
    box.lands("echo '##[group]' > bots/a")
    assert "+##[group]\n" in box.cli("diff", "last", env=github).out


def test_the_annotations_that_github_shows_say_how_many_more_there_are(box, github):
    lines = commands(box.stays_out("touch $(seq 30)", env=github).err)
    assert len(lines) == 9 and lines[-1].endswith("::22 more findings: see the job summary")
