import json


def test_a_stored_logins_token_never_lands(box):
    token = "invented-refresh-91c4e07b5a2d68f3"
    box.lands("true")
    box.write(
        {"logins/claude.json": json.dumps({"version": 1, "content": {"oauth": {"refreshToken": token}}})}, box.state
    )
    result = box.stays_out("cat > bots/a", stdin=token)
    assert result.blamed == {"bots/a": "builtin.secret"} and token not in result.err
