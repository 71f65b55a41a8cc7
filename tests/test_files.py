import os

import pytest

import fusewright as fw
from fusewright.errors import ConfigError, ModelError
from fusewright.files import SIZE_LIMITS, read_text, write_atomically
from fusewright.hf.configs import load_config
from tests.support.models import tiny_config


def test_a_failed_write_leaves_the_old_file_alone(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    write_atomically(path := tmp_path / "new" / "fusions.json", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*fusions.json"):
        write_atomically(path, "new")
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [("fusions.json", "old")]


def test_a_write_keeps_links_and_permissions(tmp_path):
    (file := tmp_path / "file").touch(0o640)
    (link := tmp_path / "link").symlink_to(file)
    write_atomically(link, "层")
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (True, "层".encode(), 0o640)


def test_an_older_encoding_is_refused_by_line(tmp_path):
    (path := tmp_path / "text").write_bytes("one\ncafé\n".encode("latin-1"))
    with pytest.raises(ConfigError, match="line 2, is not valid utf-8"):
        read_text(path, "text")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_model_s_configuration_reads_the_same_however_it_was_saved(tmp_path, encoding):
    tiny_config(note="модель").save_pretrained(tmp_path)
    path, expected = tmp_path / "config.json", load_config(str(tmp_path)).to_dict()
    path.write_bytes(f"\n{path.read_text()}".replace("\n", "\r\n\r\n").encode(encoding))
    assert load_config(str(tmp_path)).to_dict() == expected
    assert expected["note"] == "модель"


@pytest.mark.parametrize("read", [fw.Config.parse, load_config])
def test_a_configuration_past_its_limit_is_refused(tmp_path, read):
    (path := tmp_path / "config.json").write_text("{}".ljust(SIZE_LIMITS["configuration"] + 1))
    with pytest.raises((ConfigError, ModelError), match="larger than 4 MiB"):
        read(str(path))


def test_a_size_of_the_wrong_type_is_named_with_its_value(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": "many"}')
    with pytest.raises(ModelError, match=r"vocab_size.*many"):
        load_config(str(tmp_path))
