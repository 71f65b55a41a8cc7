import socket

import pytest

from fusewright.compat.batching import IS_KNOWN_ENGINE
from tests.support.models import tiny_config
from tests.support.ports import free_port
from tests.support.words import word_tokenizer


def test_an_old_engine_is_refused_with_what_to_install(fusewright, monkeypatch):
    monkeypatch.setattr("fusewright.compat.batching.IS_KNOWN_ENGINE", False)
    code, _, err = fusewright("serve", "any")
    assert code == 2 and '".[serve]"' in err


@pytest.mark.skipif(not IS_KNOWN_ENGINE, reason="needs a newer Transformers")
def test_bad_input_fails_before_anything_is_compiled(fusewright, tmp_path):
    pytest.importorskip("uvicorn")
    code, _, err = fusewright("serve", tmp_path, "--port", free_port())
    assert code == 1 and str(tmp_path) in err
    tiny_config().save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, _, err = fusewright("serve", tmp_path, "--port", port)
    assert code == 1 and f"cannot listen on 127.0.0.1:{port}" in err
    code, _, err = fusewright("serve", tmp_path, "--port", port, "--max-model-len", 10**7)
    assert code == 2 and "--max-model-len is above" in err


@pytest.mark.skipif(not IS_KNOWN_ENGINE, reason="needs a newer Transformers")
def test_it_is_not_open_beyond_loopback_unless_told(fusewright, tmp_path, monkeypatch):
    pytest.importorskip("uvicorn")
    monkeypatch.setattr(socket.socket, "bind", lambda *_: None)
    for options, code, words in (
        ((), 2, "--allow-unauthenticated"),
        (("--api-key", " "), 2, "--api-key is empty"),
        (("--api-key", "k"), 1, str(tmp_path)),
        (("--allow-unauthenticated",), 1, str(tmp_path)),
    ):
        found, _, err = fusewright("serve", tmp_path, "--host", "0.0.0.0", *options)
        assert (found, words in err) == (code, True)
