"""The file of --api-key-file."""

import pytest

from tokenwire_server.app.serving.keys import api_keys
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.startup import StartupError


def keys_in(tmp_path, text):
    (path := tmp_path / "keys").write_text(text, "utf-8-sig", newline="\r\n")
    return api_keys(ServeSettings(model="m", api_key_file=path))


def test_a_comment_may_follow_a_key(tmp_path):
    text = "# Rotated monthly.\n\none # team a\n  two\t#b\nth#ree\n  # four\n"
    assert keys_in(tmp_path, text) == dict.fromkeys(["one", "two", "th#ree"], "")


@pytest.mark.parametrize("line", ["sk-abc d ef", "sk-abcé", "one sk-abc"])
def test_a_bad_line_is_named_by_its_number_alone(tmp_path, line):
    with pytest.raises(StartupError, match="keys, line 3: a") as caught:
        keys_in(tmp_path, f"one\n\n{line}\n")
    assert "sk-abc" not in str(caught.value)
