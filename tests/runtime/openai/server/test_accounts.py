"""The tenants file."""

import hashlib

import pytest

from tp_runtime import ConfigError
from tp_runtime.openai.server.accounts import Accounts

A, B, C, EMPTY = (hashlib.sha256(key).hexdigest() for key in (b"a", b"b", b"c", b""))
GOOD = f"""# our customers
[acme]
key_sha256 = ["{A}", "{B}"]
models = ["acme-*", "base"]
weight = 2

["globex inc"]
key_sha256 = "{C}"
models = ["globex-?"]
max_sequences = 256
"""


def read(tmp_path, text):
    (tmp_path / "tenants.toml").write_bytes(text.encode(errors="surrogateescape"))
    return Accounts("operator", tmp_path / "tenants.toml", ["org/model[1]"])


@pytest.mark.parametrize("text", [GOOD, "\ufeff" + GOOD.replace("\n", "\r\n").replace(A, A.upper()).rstrip()])
def test_keys_open_their_own_models(tmp_path, text):
    accounts = read(tmp_path, text)
    acme, globex = accounts.find("a"), accounts.find("c")
    assert acme is accounts.find("b") and accounts.find("operator").is_operator and not acme.is_operator
    assert (acme.tenant, globex.tenant, globex.max_sequences) == (("acme", 2), ("globex inc", 1), 256)
    names = ["acme-sql", "Acme-sql", "not-acme-sql", "globex-1", "globex-12", "globex-1\n", "org/model[1]"]
    assert list(filter(acme.may_use, names)) == ["acme-sql", "org/model[1]"]
    assert list(filter(globex.may_use, names)) == ["globex-1"]
    assert accounts.find(A) is accounts.find("") is None


@pytest.mark.parametrize(
    "old, new, line, words",
    [
        ("weight = 2", "weight = ", 5, "not valid TOML"),
        ("= 256", "= [256", 10, "not valid TOML"),
        ('["globex inc"]', "[acme]", 7, "not valid TOML"),
        ("weight = 2", "weight = 0", 5, "'acme' has a wrong weight"),
        ("weight = 2", "weight = nan", 5, "wrong weight"),
        ("weight = 2", "wieght = 2", 5, "unknown field wieght"),
        ("= 256", "= 2.5", 10, "'globex inc' has a wrong max_sequences"),
        ('["globex-?"]', '"globex-?"', 9, "wrong models"),
        ('models = ["globex-?"]', "", 7, "has no models"),
        (C, "sk-pasted-key", 8, "wrong key_sha256"),
        (C, B, 8, "the same key as acme"),
        (C, hashlib.sha256(b"operator").hexdigest(), 8, "the same key as --api-key"),
        (C, EMPTY, 8, "an empty key"),
        ("# our customers", "\nweight = 1", 2, "not a table"),
        ("globex inc", "globex \udce9", 7, "not UTF-8"),
    ],
)
def test_a_bad_file_names_its_line_and_changes_nothing(tmp_path, old, new, line, words):
    accounts = read(tmp_path, GOOD)
    accounts.path.write_bytes(GOOD.replace(old, new).encode(errors="surrogateescape"))
    with pytest.raises(ConfigError, match=words) as caught:
        accounts.reload()
    assert f"line {line}" in str(caught.value) and "sk-pasted-key" not in str(caught.value)
    assert accounts.find("c").tenant.name == "globex inc"


def test_a_file_that_is_empty_or_missing_opens_nothing(tmp_path):
    with pytest.raises(ConfigError, match="has no tenants"):
        read(tmp_path, "\n")
    with pytest.raises(ConfigError, match="cannot read the tenants file"):
        Accounts(None, tmp_path / "absent", ["base"])
