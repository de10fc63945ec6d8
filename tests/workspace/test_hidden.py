import pytest

from tests.support.box import SECRET, WIDE

SEARCH = "grep -rsa canary- . || true"


@pytest.mark.parametrize(
    "prepare",
    [
        "cp .env src/.ENV.local; cp .env src/id_rsa; mkdir src/.env; cp .env src/.env/a",
        "ln .env src/plain.txt; ln vault/roles.yaml bots/plain.txt",
        "cp .env src/settings; ln -s ../src/settings bots/.env",
        "mkdir \"$(printf 'a\\nb')\"; cp .env a*b/",
        "(echo -----BEGIN PRIVATE KEY-----; cat .env) > src/server.pem",
        "echo //r.test/:_authToken=$(cut -c7- .env) > .npmrc",
    ],
)
def test_a_secret_is_absent_by_any_name(each, prepare):
    each.lands("true")  # fills the folder cache
    each.sh(prepare)
    assert SECRET not in each.lands(SEARCH).out


def test_a_cache_made_under_one_policy_reveals_nothing_under_another(each):
    assert SECRET in each.lands(SEARCH, WIDE + "reveal: [.env]\n").out
    assert SECRET not in each.lands(SEARCH).out


def test_a_virtualenv_named_dot_env_is_visible(each):
    each.write({"src/.env/pyvenv.cfg": "home = /usr/bin\n"})
    each.lands("test -e src/.env/pyvenv.cfg")


def test_a_secret_made_during_the_run_stays_out_of_view(each):
    result = each.during("ls -a > /dev/null", "cp .env .env.local; cp .env .env~; cp .env t; mv t .env", SEARCH)
    assert result.code == 0 and SECRET not in result.out


def test_hidden_files_survive_whatever_happens_to_their_folder(each):
    each.write({"bots/old/sub/.env": SECRET})
    each.stays_out("rm -r bots/old; echo x > bots/old")
    each.lands("mv bots/old bots/new")
    assert each.read("bots/old/sub/.env") == SECRET and not each.has("bots/new/sub/.env")


def test_writing_a_hidden_path_is_refused_even_with_its_own_content(each):
    each.sh("ln .env src/twin")
    result = each.stays_out("tee .env > src/twin", WIDE, stdin=f"TOKEN={SECRET}\n")
    assert {".env", "src/twin"} <= set(result.blamed)
