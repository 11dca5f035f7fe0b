import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from fastkge.data import downloads, load_graph
from fastkge.errors import UserError
from tests.data.graphs import TRIPLES, joined, labelled, write


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server in place of the real one, with a small graph under the name umls."""
    for folder in ("graph", "served"):
        (tmp_path / folder).mkdir()
    write(tmp_path / "graph", joined(TRIPLES[:4]), "train.txt")
    write(tmp_path / "graph", joined(TRIPLES[4:]), "test.txt")
    shutil.make_archive(tmp_path / "served" / "umls", "gztar", tmp_path / "graph")
    sha256 = hashlib.sha256((tmp_path / "served" / "umls.tar.gz").read_bytes()).hexdigest()

    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(downloads, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setitem(downloads.DOWNLOADS, "umls", downloads.Download("umls.tar.gz", sha256))
    monkeypatch.setenv("FASTKGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def test_a_known_graph_is_downloaded_once(server):
    graph = load_graph("UMLS")
    assert (labelled(graph), labelled(graph, "test")) == (TRIPLES[:4], TRIPLES[4:])
    stop(server)
    assert load_graph("umls") == graph


def test_a_download_with_the_wrong_checksum_is_not_kept(server, tmp_path):
    write(tmp_path / "served", "altered", "umls.tar.gz")
    with pytest.raises(UserError, match="SHA256"):
        load_graph("umls")
    assert not list((tmp_path / "cache").iterdir())


def test_a_damaged_cache_is_downloaded_again(server, tmp_path):
    graph = load_graph("umls")
    write(tmp_path / "cache", "cut", "umls.tar.gz")
    assert load_graph("umls") == graph


def test_offline_the_message_says_where_to_put_the_archive(server, tmp_path):
    stop(server)
    with pytest.raises(UserError) as error:
        load_graph("umls")
    assert f"put it at {tmp_path / 'cache' / 'umls.tar.gz'}" in str(error.value)
    assert downloads.BASE_URL + "umls.tar.gz" in str(error.value)
    shutil.copy(tmp_path / "served" / "umls.tar.gz", tmp_path / "cache")
    assert labelled(load_graph("umls")) == TRIPLES[:4]
